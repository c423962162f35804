// Runs every WMMA form that the compiled architecture has against a reference on the host: each layout of each matrix,
// from shared and from global memory. Also the helpers that say where a thread is.
#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

#include "require.h"
#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/wmma.cuh"

using namespace warpgemm;
using namespace warpgemm::arch;

namespace {

constexpr int kCapability = std::min({__CUDA_ARCH_LIST__}) / 10;
constexpr auto kRow = MatrixLayout::RowMajor, kColumn = MatrixLayout::ColumnMajor;

// Lines are wider than any matrix, so a wrong stride shows.
constexpr int kLines = 32, kLineBytes = 256;

struct alignas(32) Matrices {
  unsigned char a[kLines * kLineBytes], b[kLines * kLineBytes], c[kLines * kLineBytes], d[kLines * kLineBytes];
};

Matrices* on_device;
int runs = 0, failures = 0;

template <class S, class Element, MatrixLayout A, MatrixLayout B, WmmaOperator Operator, MatrixLayout C, Space Where>
__global__ void multiply(Matrices* global) {
  __shared__ Matrices shared;
  if (Where == Space::Shared && threadIdx.x == 0) memcpy(&shared, global, sizeof(Matrices));
  __syncthreads();
  Matrices& m = Where == Space::Shared ? shared : *global;

  using Multiply = WmmaMultiply<S, Element, A, B, Operator>;
  using Stored = typename WmmaElement<Element>::Stored;
  using Acc = typename WmmaElement<Element>::Acc;
  constexpr int kStride = kLineBytes * 8 / WmmaElement<Element>::kBits, kSumStride = kLineBytes / sizeof(Acc);
  typename Multiply::FragmentA a;
  typename Multiply::FragmentB b;
  typename Multiply::FragmentC acc;
  WmmaLoadA<S, Element, A, Where>::issue(a, reinterpret_cast<Stored*>(m.a), kStride);
  WmmaLoadB<S, Element, B, Where>::issue(b, reinterpret_cast<Stored*>(m.b), kStride);
  WmmaLoadC<S, Element, C, Where>::issue(acc, reinterpret_cast<Acc*>(m.c), kSumStride);
  Multiply::issue(acc, a, b);
  WmmaStoreD<S, Element, C, Where>::issue(acc, reinterpret_cast<Acc*>(m.d), kSumStride);

  __syncthreads();
  if (Where == Space::Shared && threadIdx.x == 0) memcpy(global->d, shared.d, sizeof(shared.d));
}

// Writes an element of a matrix whose memory starts as zeros.
template <class Stored, int Bits>
void put(unsigned char* matrix, MatrixLayout layout, int row, int column, long long value) {
  unsigned char* line = matrix + (layout == kRow ? row : column) * kLineBytes;
  const int along = layout == kRow ? column : row;
  if constexpr (Bits < 8) {
    line[along * Bits / 8] |= (value & ((1 << Bits) - 1)) << (along * Bits % 8);
  } else {
    const auto stored = static_cast<Stored>(static_cast<double>(value));
    std::memcpy(line + along * sizeof(Stored), &stored, sizeof(Stored));
  }
}

template <class S, class Element, MatrixLayout A, MatrixLayout B, WmmaOperator Operator, MatrixLayout C, Space Where>
void check() {
  using Traits = WmmaElement<Element>;
  using Acc = typename Traits::Acc;
  constexpr bool kUnsigned =
      std::is_same_v<Element, std::uint8_t> || std::is_same_v<Element, UInt4> || Traits::kBits == 1;
  constexpr int kRange = 1 << std::min(Traits::kBits, 8);  // every integer type's whole range, and exact in the others
  const auto draw = [] { return std::rand() % kRange - (kUnsigned ? 0 : kRange / 2); };

  static Matrices host, expected;
  host = expected = {};
  int a[S::kM][S::kK], b[S::kK][S::kN];
  for (int k = 0; k < S::kK; ++k) {
    for (int i = 0; i < S::kM; ++i) put<typename Traits::Stored, Traits::kBits>(host.a, A, i, k, a[i][k] = draw());
    for (int j = 0; j < S::kN; ++j) put<typename Traits::Stored, Traits::kBits>(host.b, B, k, j, b[k][j] = draw());
  }
  for (int i = 0; i < S::kM; ++i) {
    for (int j = 0; j < S::kN; ++j) {
      long long product = 0;
      for (int k = 0; k < S::kK; ++k)
        product += Operator == WmmaOperator::XorPopcount ? a[i][k] ^ b[k][j] : a[i][k] * b[k][j];
      // Some integer sums start so near the end of int32 that they must wrap, or saturate.
      const bool overflows = std::is_integral_v<Acc> && (i + j) % 3 == 0 && std::abs(product) > 1;
      const long long start = !overflows ? draw() : product > 0 ? INT_MAX - product / 2 : INT_MIN - product / 2;
      const long long total = start + product;
      const bool saturates = Operator == WmmaOperator::MultiplyAddSaturate;
      put<Acc, 32>(host.c, C, i, j, start);
      put<Acc, 32>(expected.d, C, i, j,
                   saturates ? std::clamp<long long>(total, INT_MIN, INT_MAX) : static_cast<int>(total));
    }
  }

  require(cudaMemcpy(on_device, &host, sizeof(host), cudaMemcpyHostToDevice));
  multiply<S, Element, A, B, Operator, C, Where><<<1, kWarpSize>>>(on_device);
  require(cudaGetLastError());
  require(cudaMemcpy(&host, on_device, sizeof(host), cudaMemcpyDeviceToHost));
  ++runs;
  if (std::memcmp(host.d, expected.d, sizeof(host.d)) == 0) return;
  ++failures;
  std::printf("wrong: %s, then %s\n", WmmaMultiply<S, Element, A, B, Operator>::kText.characters,
              WmmaStoreD<S, Element, C, Where>::kText.characters);
}

// Over a form's layouts of A and B, these also reach each layout of C in each space.
template <class S, class Element, WmmaOperator Operator = WmmaOperator::MultiplyAdd>
void check_form() {
  if constexpr (WmmaMultiply<S, Element, kRow, kColumn, Operator>::kMinCapability <= kCapability) {
    check<S, Element, kRow, kColumn, Operator, kRow, Space::Shared>();
    check<S, Element, kRow, kColumn, Operator, kColumn, Space::Global>();
    if constexpr (WmmaElement<Element>::kBits >= 8) {
      check<S, Element, kColumn, kRow, Operator, kColumn, Space::Shared>();
      check<S, Element, kColumn, kRow, Operator, kRow, Space::Global>();
      check<S, Element, kRow, kRow, Operator, kRow, Space::Shared>();
      check<S, Element, kColumn, kColumn, Operator, kRow, Space::Global>();
    }
  }
}

template <class Element, WmmaOperator Operator = WmmaOperator::MultiplyAdd>
void check_three_shapes() {
  check_form<Shape<16, 16, 16>, Element, Operator>();
  check_form<Shape<32, 8, 16>, Element, Operator>();
  check_form<Shape<8, 32, 16>, Element, Operator>();
}

template <WmmaOperator Operator>
void check_integers() {
  check_three_shapes<std::int8_t, Operator>();
  check_three_shapes<std::uint8_t, Operator>();
  check_form<Shape<8, 8, 32>, Int4, Operator>();
  check_form<Shape<8, 8, 32>, UInt4, Operator>();
}

__global__ void locate(int* sms, int* wrong_lanes, bool stop) {
  if (stop) breakpoint();
  if (lane_id() != unhoisted_lane_id()) atomicAdd(wrong_lanes, 1);
  sms[blockIdx.x] = sm_id();
}

void check_helpers() {
  constexpr int kBlocks = 4096;
  static int results[kBlocks + 1];
  int* const sms = reinterpret_cast<int*>(on_device);
  int sm_count = 0;
  require(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, 0));
  require(cudaMemset(sms, 0, sizeof(results)));
  locate<<<kBlocks, 1024>>>(sms, sms + kBlocks, false);
  require(cudaMemcpy(results, sms, sizeof(results), cudaMemcpyDeviceToHost));
  const std::set<int> seen(results, results + kBlocks);
  if (results[kBlocks] == 0 && std::ssize(seen) > sm_count / 2 && std::ssize(seen) <= sm_count) return;
  ++failures;
  std::printf("wrong: %d lane ids, and %zu SM ids on %d SMs\n", results[kBlocks], seen.size(), sm_count);
}

}  // namespace

int main() {
  require(cudaMalloc(&on_device, sizeof(Matrices)));
  check_helpers();
  check_three_shapes<Float16>();
  check_three_shapes<BFloat16>();
  check_form<Shape<16, 16, 8>, TFloat32>();
  check_form<Shape<8, 8, 4>, double>();
  check_integers<WmmaOperator::MultiplyAdd>();
  check_integers<WmmaOperator::MultiplyAddSaturate>();
  check_form<Shape<8, 8, 128>, Bit, WmmaOperator::XorPopcount>();
  check_form<Shape<8, 8, 128>, Bit, WmmaOperator::AndPopcount>();
  std::printf("compute_%d: %d runs, %d wrong\n", kCapability, runs, failures);
  return failures == 0 ? 0 : 1;
}
