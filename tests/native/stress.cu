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

__global__ void count_wrong(Gemm gemm, int* wrong) {
  const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= gemm.n) return;
  float sum = read(gemm.bias, 0, column) + gemm.beta.as<float>() * read(gemm.c, row, column);
  for (int k = 0; k < gemm.k; ++k) sum += read(gemm.a, row, k) * read(gemm.b, column, k);
  const float result = (gemm.activation == Activation::Relu ? fmaxf(sum, 0) : sum) + read(gemm.residual, row, column);
  const auto differs = [&](const Matrix& matrix, float exact) {
    const float rounded = matrix.type == DataType::Float32 ? exact : widen(__float2bfloat16_rn(exact));
    return matrix && read(matrix, row, column) != rounded;
  };
  if (differs(gemm.output, result) || differs(gemm.preactivation, sum)) atomicAdd(wrong, 1);
}

struct Memory {
  BFloat16* inputs;   // a, b and a source
  BFloat16* outputs;  // the preactivation, and room for an fp32 output
  int* wrong;
};

// Epilogue 0 is bare, 1 to 3 use the staging buffers in each of their orders, and 4 stores directly.
constexpr int kEpilogues = 5;

Gemm make_gemm(const Memory& memory, int m, int n, int k, Major major, int epilogue) {
  const auto matrix = [](BFloat16* data) { return Matrix{data, DataType::BFloat16, 0, kPitch, 1}; };
  const auto operand = [&](BFloat16* data) { return major == Major::K ? matrix(data) : matrix(data).transposed(); };
  const Matrix source = matrix(memory.inputs + 2 * kElements);
  Gemm gemm{.m = m, .n = n, .k = k, .a = operand(memory.inputs), .b = operand(memory.inputs + kElements), .beta = 2};
  gemm.output = matrix(memory.outputs + kElements);
  if (epilogue > 0) gemm.bias = source, gemm.bias.row_stride = 0, gemm.activation = Activation::Relu;
  if (epilogue == 1) gemm.c = source;
  if (epilogue >= 2) gemm.residual = source;
  if (epilogue == 1 || epilogue == 3) gemm.preactivation = matrix(memory.outputs);
  if (epilogue == 4) gemm.output.type = DataType::Float32;
  return gemm;
}

template <class Config, Major Layout>
int stress(const char* name, const Memory& memory) {
  using Kernel = kernel::HopperGemm<Config, BFloat16, Layout, Layout, epilogue::BuiltIn, Dawdling>;
  constexpr int kClusterM = Config::Cluster::kM, kClusterN = Config::Cluster::kN;
  int runs = 0, failures = 0;
  for (int steps = 0; steps <= 2 * Config::kStages + 1; ++steps) {
    for (const auto [rows, columns] : {std::pair{1, 1}, {3, 1}, {1, 3}, {2, 2}, {3, 3}, {5, 3}}) {
      const int cluster_tiles = ceil_div(rows, kClusterM) * ceil_div(columns, kClusterN);
      for (int tiles_a_block = 1; tiles_a_block <= std::min(3, cluster_tiles); ++tiles_a_block) {
        for (int epilogue = 0; epilogue < kEpilogues; ++epilogue, ++runs) {
          const Gemm gemm = make_gemm(memory, rows * Config::Tile::kM - 3, columns * Config::Tile::kN - 8,
                                      std::max(steps * 64 - 5, 0), Layout, epilogue);
          const int blocks = ceil_div(cluster_tiles, tiles_a_block) * kClusterM * kClusterN;
          int wrong = 0;
          require(cudaMemset(memory.outputs, 0xff, 3 * kElements * sizeof(BFloat16)));
          require(cudaMemset(memory.wrong, 0, sizeof(int)));
          require(Kernel::launch(gemm, {.device = 0, .sm_count = blocks, .stream = nullptr}));
          count_wrong<<<dim3(gemm.m, ceil_div(gemm.n, 128)), 128>>>(gemm, memory.wrong);
          require(cudaMemcpy(&wrong, memory.wrong, sizeof(int), cudaMemcpyDeviceToHost));
          if (wrong != 0 && failures++ < 5) {
            std::printf("%s: %d wrong at M=%d N=%d K=%d, %d blocks, epilogue %d\n", name, wrong, gemm.m, gemm.n, gemm.k,
                        blocks, epilogue);
          }
        }
      }
    }
  }
  std::printf("%s: %d runs, %d wrong\n", name, runs, failures);
  return failures;
}

}  // namespace

#define STRESS(Config, layout) stress<kernels::Config, Major::layout>(#Config " " #layout, memory)

int main(int count, char** arguments) {
  if (count > 1 && std::string_view(arguments[1]) == "hang") {
    wait_for_ever<<<1, 1>>>();
    require(cudaDeviceSynchronize());
    return 0;
  }
  Memory memory;
  require(cudaMalloc(&memory.inputs, 3 * kElements * sizeof(BFloat16)));
  require(cudaMalloc(&memory.outputs, 3 * kElements * sizeof(BFloat16)));
  require(cudaMalloc(&memory.wrong, sizeof(int)));
  fill<<<3 * kElements / 256, 256>>>(memory.inputs, 1);
  const int failures = STRESS(Shared128x256, K) + STRESS(Shared128x256, MN) + STRESS(Turns128x192, K) +
                       STRESS(Turns128x192, MN) + STRESS(Turns128x128, K) + STRESS(Turns64x192, K) +
                       STRESS(Turns64x128, K) + STRESS(Turns64x64, K);
  return failures == 0 ? 0 : 1;
}
