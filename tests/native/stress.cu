// Runs the Hopper pipeline with every role delayed at random, and with waits that trap if they do not end. Operands are
// small integers, so every run must give exactly the bits of a plain reference. `stress hang` shows that the trap
// works.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "kernels/hopper_configs.h"
#include "require.h"
#include "warpgemm/kernel/hopper.cuh"

using namespace warpgemm;

namespace {

__host__ __device__ unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x45d9f3bU;
  x = (x ^ x >> 16) * 0x45d9f3bU;
  return x ^ x >> 16;
}

struct Dawdling {
  // One pause in four is up to 2 microseconds, longer than a step; one in 64 is up to 16, longer than a whole lap.
  static WARPGEMM_DEVICE void pause() {
    const unsigned dice = scramble(static_cast<unsigned>(clock()) + blockIdx.x * 977 + threadIdx.x / kWarpSize * 131);
    if (dice % 4 == 0) __nanosleep(dice / 64 % (dice % 64 == 0 ? 16384 : 2048));
  }

  static WARPGEMM_DEVICE void wait(arch::Mbarrier barrier, int parity) {
    pause();
    for (const unsigned start = clock(); !barrier.try_wait(parity);) {
      // After about a second, by a store to address zero: a `trap` instruction would make ptxas serialise the wgmma
      // of the largest tiles, and hide their races.
      if (static_cast<unsigned>(clock()) - start > 2'000'000'000U) asm volatile("st.global.u32 [%0], 0;" ::"l"(0L));
    }
    pause();
  }
};

__global__ void wait_for_ever() {
  __shared__ std::uint64_t word;
  const arch::Mbarrier barrier{arch::shared_address(&word)};
  barrier.init(1);
  Dawdling::wait(barrier, 0);
}

constexpr int kPitch = 2048, kElements = kPitch * kPitch;

__global__ void fill(BFloat16* data, unsigned seed) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  assign(data[i], static_cast<float>(static_cast<int>(scramble(i + seed * kElements) % 7) - 3));
}

__device__ float read(const Matrix& matrix, int row, int column) {
  if (!matrix) return 0;
  const Position at{0, row, column};
  return matrix.type == DataType::Float32 ? *matrix.at<float>(at) : widen(*matrix.at<BFloat16>(at));
}

__device__ float product(const Matrix& a, const Matrix& b, int row, int column, int depth) {
  float sum = 0;
  for (int k = 0; k < (a ? depth : 0); ++k) sum += read(a, row, k) * read(b, column, k);
  return sum;
}

// Sparse metadata is one of the six patterns; int8's scales are 1 or 2.
__global__ void fill_metadata(std::uint8_t* places, float* scales) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  constexpr std::uint8_t kPatterns[] = {0x4, 0x8, 0xc, 0x9, 0xd, 0xe};
  places[i] = kPatterns[scramble(i) % 6] | kPatterns[scramble(~i) % 6] << 4;
  if (i < kPitch) scales[i] = 1 + scramble(i) % 2;
}

__device__ float packed_product(const Gemm& gemm, int row, int column) {
  float sum = 0;
  if (gemm.packing == Packing::Int8) {
    for (int k = 0; k < gemm.k; ++k) sum += read(gemm.a, row, k) * *gemm.b.at<std::int8_t>({0, column, k});
    return sum * read(gemm.b_scale, 0, column);
  }
  for (int kept = 0; kept < packed::value_count(gemm.packing, gemm.k); ++kept) {
    const int k = kept / 2 * 4 + (*gemm.metadata.at<std::uint64_t>({0, kept / 32, column}) >> kept % 32 * 2 & 3);
    if (k < gemm.k) sum += read(gemm.a, row, k) * read(gemm.b, column, kept);
  }
  return sum;
}

// The activation is ReLU or none.
__global__ void count_wrong(Gemm gemm, int* wrong) {
  const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= gemm.n) return;
  const auto check = [&](const Matrix& matrix, float exact) {
    const float rounded = matrix.type == DataType::Float32 ? exact : widen(__float2bfloat16_rn(exact));
    if (matrix && read(matrix, row, column) != rounded) atomicAdd(wrong, 1);
  };
  const auto activate = [&](float value) { return gemm.activation == Activation::Relu ? fmaxf(value, 0) : value; };
  const float first =
      gemm.packing == Packing::None ? product(gemm.a, gemm.b, row, column, gemm.k) : packed_product(gemm, row, column);
  const float sum = first + product(gemm.a2, gemm.b2, row, column, gemm.k) + read(gemm.bias, 0, column) +
                    gemm.beta.as<float>() * read(gemm.c, row, column);
  if (gemm.fusion == Fusion::Linear) {
    check(gemm.preactivation, sum);
    check(gemm.output, activate(sum) + read(gemm.residual, row, column));
    if (column > 0) return;
    float total = 0;
    for (int k = 0; k < gemm.k; ++k) total += read(gemm.a, row, k);
    check(gemm.row_sums, total);
  } else if (gemm.fusion == Fusion::Gated) {
    const float up = product(gemm.a, gemm.b2, row, column, gemm.k) + read(gemm.up_bias, 0, column);
    check(gemm.preactivation, sum);
    check(gemm.up_preactivation, up);
    check(gemm.output, activate(sum) * up);
  } else {
    const float gate = read(gemm.preactivation, row, column);
    const float up = gemm.up_preactivation ? read(gemm.up_preactivation, row, column) : 1;
    check(gemm.output, gate > 0 ? sum * up : 0);
    check(gemm.up_output, sum * activate(gate));
    check(gemm.hidden, activate(gate) * up);
  }
}

constexpr int kInputs = 4, kOutputs = 3;

struct Memory {
  BFloat16* inputs;   // a, b and two more
  BFloat16* outputs;  // an fp32 output takes the last two
  std::uint8_t* places;
  float* scales;
  int* wrong;
};

// Linear: 0 is a bare pair, or has row sums; 1 to 3 use the staging buffers in each of their orders; 4 stores directly.
// The others go with and without their optional matrices.
constexpr int epilogues(Fusion fusion) { return fusion == Fusion::Linear ? 5 : 2; }

Gemm make_gemm(const Memory& memory, int m, int n, int k, Major major_a, Major major_b, Fusion fusion, bool sums_rows,
               int epilogue) {
  const auto matrix = [](BFloat16* data) { return Matrix{data, DataType::BFloat16, 0, kPitch, 1}; };
  const auto input = [&](int i, Major major = Major::K) {
    const Matrix rows = matrix(memory.inputs + i * kElements);
    return major == Major::K ? rows : rows.transposed();
  };
  const auto output = [&](int i) { return matrix(memory.outputs + i * kElements); };
  const auto bias = [&](int i) { return Matrix{input(i).data, DataType::BFloat16, 0, 0, 1}; };
  Gemm gemm{.m = m,
            .n = n,
            .k = k,
            .a = input(0, major_a),
            .b = input(1, major_b),
            .output = output(1),
            .beta = 2,
            .activation = Activation::Relu,
            .fusion = fusion};
  if (fusion == Fusion::Gated) {
    gemm.b2 = input(2);
    if (epilogue == 1)
      gemm.bias = bias(2), gemm.up_bias = bias(3), gemm.preactivation = output(0), gemm.up_preactivation = output(2);
  } else if (fusion != Fusion::Linear) {
    gemm.preactivation = input(2);
    if (fusion == Fusion::GatedDerivative) gemm.up_preactivation = input(3), gemm.up_output = output(2);
    if (epilogue == 1) gemm.hidden = output(0);
  } else if (epilogue == 0) {
    gemm.activation = Activation::None;
    if (sums_rows) gemm.row_sums = output(0);
    if (!sums_rows) gemm.a2 = input(2, major_a), gemm.b2 = input(3, major_b);
  } else {
    gemm.bias = bias(2);
    (epilogue == 1 ? gemm.c : gemm.residual) = input(2);
    if (epilogue == 1 || epilogue == 3) gemm.preactivation = output(0);
    if (epilogue == 4) gemm.output.type = DataType::Float32;
  }
  return gemm;
}

// Makes b's memory the values of a packed weight.
void pack(Gemm& gemm, const Memory& memory, Packing packing) {
  gemm.packing = packing;
  gemm.a2 = gemm.b2 = {};
  if (packing == Packing::Sparse) {
    gemm.metadata = {memory.places, DataType::Int64, 0, kPitch, 1};
    gemm.group = packed::kSparseGroup;
  } else {
    gemm.b.type = DataType::Int8;
    gemm.b_scale = {memory.scales, DataType::Float32, 0, 0, 1};
  }
}

template <class Config, Major MajorA, Major MajorB, Fusion Kind, class Element = BFloat16>
int stress(const char* name, const Memory& memory) {
  using Kernel = kernel::HopperGemm<Config, Element, MajorA, MajorB, Kind, Dawdling>;
  constexpr int kClusterM = Config::Cluster::kM, kClusterN = Config::Cluster::kN;
  int runs = 0, failures = 0;
  const auto run = [&](const Gemm& gemm, int blocks, int split) {
    int wrong = 0;
    require(cudaMemset(memory.outputs, 0xff, kOutputs * kElements * sizeof(BFloat16)));
    require(cudaMemset(memory.wrong, 0, sizeof(int)));
    require(Kernel::launch(gemm, {.device = 0, .sm_count = blocks, .stream = nullptr}, split));
    count_wrong<<<dim3(gemm.m, ceil_div(gemm.n, 128)), 128>>>(gemm, memory.wrong);
    require(cudaMemcpy(&wrong, memory.wrong, sizeof(int), cudaMemcpyDeviceToHost));
    if (++runs; wrong != 0 && failures++ < 5) {
      std::printf("%s: %d wrong at M=%d N=%d K=%d, %d blocks, split %d\n", name, wrong, gemm.m, gemm.n, gemm.k, blocks,
                  split);
    }
  };

  for (int steps = 0; steps <= std::min(2 * Config::kStages + 1, kPitch / Kernel::kDepth); ++steps) {
    for (const auto [rows, columns] :
         std::initializer_list<std::pair<int, int>>{{1, 1}, {3, 1}, {1, 3}, {2, 2}, {3, 3}, {5, 3}}) {
      const int cluster_tiles = ceil_div(rows, kClusterM) * ceil_div(columns, kClusterN);
      for (int epilogue = 0; epilogue < epilogues(Kind); ++epilogue) {
        Gemm gemm =
            make_gemm(memory, rows * Config::Tile::kM - 3, columns * Config::Tile::kN / kSumsPerOutput<Kind> - 8,
                      std::max(steps * Kernel::kDepth - 5, 0), MajorA, MajorB, Kind, Kernel::kSumsRows, epilogue);
        if (kIsPacked<Element>) pack(gemm, memory, kPackingOf<Element>);
        for (int tiles_a_block = 1; tiles_a_block <= std::min(3, cluster_tiles); ++tiles_a_block) {
          run(gemm, ceil_div(cluster_tiles, tiles_a_block) * kClusterM * kClusterN, 1);
        }
        if (Kernel::kCanSplit) run(gemm, cluster_tiles, 2 + runs % 7);
      }
    }
  }
  std::printf("%s: %d runs, %d wrong\n", name, runs, failures);
  return failures;
}

}  // namespace

#define STRESS(Config, a, b, fusion) \
  stress<kernels::Config, Major::a, Major::b, Fusion::fusion>(#Config " " #a " " #b " " #fusion, memory)
#define STRESS_PACKED(Config, How) \
  stress<kernels::Config, Major::K, Major::K, Fusion::Linear, Packed<Packing::How, BFloat16>>(#Config " " #How, memory)

int main(int count, char** arguments) {
  if (count > 1 && std::string_view(arguments[1]) == "hang") {
    wait_for_ever<<<1, 1>>>();
    require(cudaDeviceSynchronize());
    return 0;
  }
  Memory memory;
  require(cudaMalloc(&memory.inputs, kInputs * kElements * sizeof(BFloat16)));
  require(cudaMalloc(&memory.outputs, kOutputs * kElements * sizeof(BFloat16)));
  require(cudaMalloc(&memory.wrong, sizeof(int)));
  fill<<<kInputs * kElements / 256, 256>>>(memory.inputs, 1);
  require(cudaMalloc(&memory.places, kElements / 8));
  require(cudaMalloc(&memory.scales, kPitch * sizeof(float)));
  fill_metadata<<<kElements / 8 / 256, 256>>>(memory.places, memory.scales);
  // One kernel for each arrangement of roles, barriers and buffers.
  const int failures = STRESS(Shared128x256Pair, K, K, Linear) + STRESS(Turns128x192Pair, K, MN, Linear) +
                       STRESS(Turns128x128, MN, MN, Linear) + STRESS(Shared192x96, MN, MN, Linear) +
                       STRESS(Shared128x64, K, K, Linear) + STRESS(Shared16x32, K, K, Linear) +
                       STRESS(Turns128x128, K, K, Gated) + STRESS(Shared64x64, K, K, Gated) +
                       STRESS(Derivative128x128, K, MN, Derivative) + STRESS(Shared64x64, K, MN, GatedDerivative) +
                       STRESS_PACKED(Sparse256x128Quad, Sparse) + STRESS_PACKED(Sparse256x128Pair, Sparse) +
                       STRESS_PACKED(Packed128x128, Sparse) + STRESS_PACKED(Packed64x128, Int8);
  return failures == 0 ? 0 : 1;
}
