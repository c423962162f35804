// A product with a user's own activation, composed from warpgemm's layers, with no PyTorch:
//
//   nvcc -std=c++20 -arch=sm_80 -I"$(python -c 'import warpgemm; print(warpgemm.include_dir())')" own_activation.cu
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "warpgemm/kernel/multistage.cuh"

using namespace warpgemm;

// Squashes each value into (-cap, cap), as some models do to their logits.
struct SoftCap {
  float cap;

  __host__ __device__ float forward(float x) const { return cap * tanhf(x / cap); }
};

struct Config {
  using Tile = Shape<128, 64>;
  using WarpTile = Shape<64, 32>;
  static constexpr int kStages = 3, kMinBlocks = 2;
  static constexpr bool kGathers = false;
};

using Policy = warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Float16>>;
using Kernel = kernel::MultistageGemm<Config, Policy, Major::K, Major::K, epilogue::Always<SoftCap>>;

void require(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("CUDA error: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

template <class Element>
Matrix upload(const std::vector<Element>& values, int columns) {
  void* data = nullptr;
  require(cudaMalloc(&data, values.size() * sizeof(Element)));
  require(cudaMemcpy(data, values.data(), values.size() * sizeof(Element), cudaMemcpyHostToDevice));
  return {.data = data, .type = ElementTraits<Element>::kType, .row_stride = columns, .column_stride = 1};
}

int main() {
  constexpr int kM = 300, kN = 200, kK = 136;
  std::vector<Float16> a(kM * kK), b(kN * kK);
  for (auto* operand : {&a, &b}) {
    for (Float16& value : *operand) assign(value, static_cast<float>(std::rand() % 5 - 2));
  }
  std::vector<float> output(kM * kN, NAN);

  const SoftCap functor{.cap = 30};
  const Gemm gemm{.m = kM, .n = kN, .k = kK, .a = upload(a, kK), .b = upload(b, kK), .output = upload(output, kN)};
  require(Kernel::launch(gemm, kernel::Queue{}, {functor}));
  require(cudaMemcpy(output.data(), gemm.output.data, output.size() * sizeof(float), cudaMemcpyDeviceToHost));

  int wrong = 0;
  for (int i = 0; i < kM * kN; ++i) {
    float sum = 0;
    for (int k = 0; k < kK; ++k) sum += widen(a[i / kN * kK + k]) * widen(b[i % kN * kK + k]);
    wrong += std::fabs(output[i] - functor.forward(sum)) < 1e-4F ? 0 : 1;
  }
  std::printf("%d of %d elements are wrong\n", wrong, kM * kN);
  return wrong == 0 ? 0 : 1;
}
