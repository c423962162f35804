// Runs the Hopper pipeline with every role delayed at random, and with waits that trap if they do not end. Operands are
// small integers, so every run must give exactly the bits of a plain reference. `stress hang` shows that the trap
// works.
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/hopper_configs.h"
#include "require.h"
#include "warpgemm/epilogue/activation_backward.h"
#include "warpgemm/epilogue/gated.h"
#include "warpgemm/epilogue/scaled.h"
#include "warpgemm/kernel/hopper_kernel.cuh"
#include "warpgemm/scheduler/grouped.cuh"

using namespace warpgemm;

namespace {

__host__ __device__ unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x45d9f3bU;
  x = (x ^ x >> 16) * 0x45d9f3bU;
  return x ^ x >> 16;
}

struct RandomDelays {
  // One pause in four is up to 2 microseconds, longer than a k-tile; one in 64 is up to 16, longer than all the stages.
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
  RandomDelays::wait(barrier, 0);
}

constexpr int kPitch = 2048, kElements = kPitch * kPitch;

__global__ void fill(BFloat16* data, unsigned seed) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  assign(data[i], static_cast<float>(static_cast<int>(scramble(i + seed * kElements) % 7) - 3));
}

__global__ void fill_rows(int* rows) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  rows[i] = static_cast<int>(scramble(i) % kPitch);
}

__device__ float read(const Matrix& matrix, int row, int column) {
  if (!matrix) return 0;
  const Position at{0, row, column};
  return matrix.type == DataType::Float32 ? *matrix.at<float>(at) : widen(*matrix.at<BFloat16>(at));
}

__device__ float product(const Matrix& a, const Matrix& b, int row, int column, int k_end) {
  float acc = 0;
  for (int k = 0; k < (a ? k_end : 0); ++k) acc += read(a, row, k) * read(b, column, k);
  return acc;
}

// Sparse metadata is one of the six patterns; int8's scales are 1 or 2.
__global__ void fill_metadata(std::uint8_t* indices, float* scales) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  constexpr std::uint8_t kPatterns[] = {0x4, 0x8, 0xc, 0x9, 0xd, 0xe};
  indices[i] = kPatterns[scramble(i) % 6] | kPatterns[scramble(~i) % 6] << 4;
  if (i < kPitch) scales[i] = 1 + scramble(i) % 2;
}

__device__ float packed_product(const Problem& problem, int row, int column) {
  float acc = 0;
  if (problem.packing == Packing::Int8) {
    for (int k = 0; k < problem.k; ++k) acc += read(problem.a, row, k) * *problem.b.at<std::int8_t>({0, column, k});
    return acc;
  }
  for (int kept = 0; kept < packed::value_count(problem.packing, problem.k); ++kept) {
    const int k = kept / 2 * 4 + (*problem.metadata.at<std::uint64_t>({0, kept / 32, column}) >> kept % 32 * 2 & 3);
    if (k < problem.k) acc += read(problem.a, row, k) * read(problem.b, column, kept);
  }
  return acc;
}

// One element of the output, and its accumulators. The activation is ReLU or none.
struct Element {
  int row, column;
  float first, second;
  int* wrong;

  __device__ float operator[](const Matrix& matrix) const { return read(matrix, row, column); }

  __device__ void check(const Matrix& matrix, float exact) const {
    const float rounded = matrix.type == DataType::Float32 ? exact : widen(__float2bfloat16_rn(exact));
    if (matrix && (*this)[matrix] != rounded) atomicAdd(wrong, 1);
  }
};

__device__ void check(const epilogue::Linear<>& linear, Element at) {
  const float value = at.first + at[linear.bias] + linear.beta.as<float>() * at[linear.c];
  at.check(linear.preactivation, value);
  at.check(linear.output, (linear.activation == Activation::Relu ? fmaxf(value, 0) : value) + at[linear.residual]);
}

__device__ void check(const epilogue::WeightScaled& scaled, Element at) {
  at.first *= at[scaled.b_scale];
  check(static_cast<const epilogue::Linear<>&>(scaled), at);
}

__device__ void check(const epilogue::Gated& gated, Element at) {
  const float gate = at.first + at[gated.gate_bias], up = at.second + at[gated.up_bias];
  at.check(gated.saved_gate, gate);
  at.check(gated.saved_up, up);
  at.check(gated.output, fmaxf(gate, 0) * up);
}

template <bool IsGated>
__device__ void check(const epilogue::ActivationBackward<IsGated>& backward, Element at) {
  const float gate = at[backward.gate], up = IsGated ? at[backward.up] : 1;
  at.check(backward.grad_gate, gate > 0 ? at.first * up : 0);
  if (IsGated) at.check(backward.grad_up, at.first * fmaxf(gate, 0));
  at.check(backward.hidden, fmaxf(gate, 0) * up);
}

// What VaryingK reads from memory: the k-tiles that a tile leaves out, by its index along N.
__device__ int left_out[3] = {0, 3, 1};

// A scheduler whose tiles differ in their K, as those of a grouped product do.
template <class Mainloop>
struct VaryingK : scheduler::Persistent<Mainloop> {
  using Base = scheduler::Persistent<Mainloop>;
  using Base::Base;
  static constexpr bool kReadsMemory = true;

  __device__ scheduler::KRange k_range(int work) const {
    if (!Base::has(work)) return {0, 0};
    return {0, max(Base::k_range(work).count - left_out[Base::origin(work).column / Mainloop::OutputTile::kN], 0)};
  }
};

template <class Tile, bool VariesK, class Epilogue>
__global__ void count_wrong(Problem problem, Epilogue epilogue, int* wrong) {
  const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= problem.n) return;
  const int k =
      VariesK ? min((ceil_div(problem.k, Tile::kK) - left_out[column / Tile::kN]) * Tile::kK, problem.k) : problem.k;
  const int a_row = problem.groups.gathered_rows ? problem.groups.gathered_rows[row] : row;
  const float first = problem.packing == Packing::None ? product(problem.a, problem.b, a_row, column, k)
                                                       : packed_product(problem, row, column);
  const Element at{.row = row,
                   .column = column,
                   .first = first + product(problem.a2, problem.b2, row, column, k),
                   .second = Epilogue::kAccumulators == 2 ? product(problem.a, problem.b2, a_row, column, k) : 0,
                   .wrong = wrong};
  check(epilogue, at);
  if (column > 0) return;
  float total = 0;
  for (int i = 0; i < k; ++i) total += read(problem.a, row, i);
  at.check(problem.row_sums, total);
}

constexpr int kInputs = 4, kOutputs = 3;

struct Memory {
  BFloat16* inputs;   // a, b and two more
  BFloat16* outputs;  // an fp32 output takes the last two
  std::uint8_t* indices;
  float* scales;
  int *wrong, *ends, *gathered_rows;

  Matrix input(int i, Major major = Major::K) const {
    const Matrix rows{inputs + i * kElements, DataType::BFloat16, 0, kPitch, 1};
    return major == Major::K ? rows : rows.transposed();
  }
  Matrix output(int i) const { return {outputs + i * kElements, DataType::BFloat16, 0, kPitch, 1}; }
};

// The variants of each epilogue. The linear ones use the staging buffers in each of their orders, and then store
// directly. The others go with and without their optional operands.
std::vector<epilogue::Linear<>> variants(const Memory& memory, epilogue::Linear<>) {
  std::vector<epilogue::Linear<>> all(
      6, {.bias = memory.input(2), .output = memory.output(1), .beta = 2, .activation = Activation::Relu});
  all[0] = {.output = memory.output(1)};
  all[1].c = all[4].c = memory.input(3);
  all[2].residual = all[3].residual = all[4].residual = all[5].residual = memory.input(2);
  all[1].preactivation = all[3].preactivation = memory.output(0);
  all[5].output.type = DataType::Float32;
  return all;
}

std::vector<epilogue::WeightScaled> variants(const Memory& memory, epilogue::WeightScaled) {
  std::vector<epilogue::WeightScaled> all;
  for (const auto& linear : variants(memory, epilogue::Linear<>()))
    all.push_back({linear, Matrix{memory.scales, DataType::Float32, 0, 0, 1}});
  return all;
}

std::vector<epilogue::Gated> variants(const Memory& memory, epilogue::Gated) {
  return {
      {.output = memory.output(1), .activation = Activation::Relu},
      {{}, memory.input(2), memory.input(3), memory.output(0), memory.output(2), memory.output(1), Activation::Relu}};
}

template <bool IsGated>
auto variants(const Memory& memory, epilogue::ActivationBackward<IsGated>) {
  std::vector<epilogue::ActivationBackward<IsGated>> all(
      2, {{}, memory.input(2), memory.input(3), memory.output(1), memory.output(2), {}, Activation::Relu});
  all[1].hidden = memory.output(0);
  return all;
}

// With `has_extras`, a dense product also gets row sums, or else a second segment of K.
template <class Mainloop>
Problem make_problem(const Memory& memory, int m, int n, int k, bool has_extras) {
  Problem problem{
      .m = m, .n = n, .k = k, .a = memory.input(0, Mainloop::kMajorA), .b = memory.input(1, Mainloop::kMajorB)};
  problem.packing = kPackingOf<typename Mainloop::Element>;
  if (problem.packing == Packing::Sparse) {
    problem.metadata = {memory.indices, DataType::Int64, 0, kPitch, 1};
    problem.group = packed::kSparseGroup;
  } else if (problem.packing == Packing::Int8) {
    problem.b.type = DataType::Int8;
  } else if (Mainloop::kAccumulators == 2) {
    problem.b2 = memory.input(2);
  } else if (has_extras && Mainloop::kSumsRows) {
    problem.row_sums = memory.output(0);
  } else if (has_extras) {
    problem.a2 = memory.input(2, Mainloop::kMajorA);
    problem.b2 = memory.input(3, Mainloop::kMajorB);
  }
  return problem;
}

template <class Epilogue>
using Parts = std::vector<std::pair<Problem, Epilogue>>;

// Counts the runs of one kernel, and those with a wrong result.
struct Tally {
  const char* name;
  const Memory& memory;
  int runs = 0, failures = 0;

  template <class Kernel, bool VariesK = false>
  void run(const Problem& problem, const typename Kernel::Epilogue& epilogue, int blocks,
           typename Kernel::Arguments arguments) {
    run<Kernel, VariesK>(problem, epilogue, blocks, arguments, {{problem, epilogue}});
  }

  // `parts` are the plain products that the launch amounts to.
  template <class Kernel, bool VariesK = false>
  void run(const Problem& problem, const typename Kernel::Epilogue& epilogue, int blocks,
           typename Kernel::Arguments arguments, const Parts<typename Kernel::Epilogue>& parts) {
    int wrong = 0;
    require(cudaMemset(memory.outputs, 0xff, kOutputs * kElements * sizeof(BFloat16)));
    require(cudaMemset(memory.wrong, 0, sizeof(int)));
    require(Kernel::launch(problem, epilogue, {.device = 0, .sm_count = blocks, .stream = nullptr}, arguments));
    for (const auto& [part, its_epilogue] : parts) {
      if (part.m == 0) continue;
      count_wrong<typename Kernel::Mainloop::OutputTile, VariesK>
          <<<dim3(part.m, ceil_div(part.n, 128)), 128>>>(part, its_epilogue, memory.wrong);
    }
    require(cudaMemcpy(&wrong, memory.wrong, sizeof(int), cudaMemcpyDeviceToHost));
    if (++runs; wrong != 0 && failures++ < 5)
      std::printf("%s: %d wrong in run %d, at M=%d N=%d K=%d on %d blocks\n", name, wrong, runs, problem.m, problem.n,
                  problem.k, blocks);
  }

  int report() const {
    std::printf("%s: %d runs, %d wrong\n", name, runs, failures);
    return failures;
  }
};

// Random tiles and clusters, on grids of a few clusters.
template <class Config, Major MajorA, Major MajorB, class Epilogue>
int stress_swapped(const char* name, const Memory& memory) {
  using Mainloop = mainloop::HopperSwapped<Config, BFloat16, MajorA, MajorB, Epilogue::kAccumulators, RandomDelays>;
  using Kernel = kernel::HopperKernel<Mainloop, scheduler::RuntimePersistent<Mainloop>, Epilogue>;
  Tally tally{name, memory};
  while (tally.runs < 600) {
    const RuntimeTile tile{std::rand() % 33 * 8, 1 << std::rand() % 3, 1 << std::rand() % 3};
    if (!Mainloop::accepts(tile)) continue;
    for (const Epilogue& epilogue : variants(memory, Epilogue())) {
      if (!epilogue::can_use_tma(epilogue, {1, 1, 8}, DataType::BFloat16)) continue;
      const Problem problem = make_problem<Mainloop>(
          memory, 1 + std::rand() % (5 * tile.rows), 8 + std::rand() % 100 * 8, std::max(std::rand() % 1200 - 50, 0),
          std::is_same_v<Epilogue, epilogue::Linear<>> && std::rand() % 4 == 0);
      tally.run<Kernel>(problem, epilogue, (2 + std::rand() % 3) * tile.cluster_size(), tile);
    }
  }
  return tally.report();
}

template <class Config, Major MajorA, Major MajorB, class Epilogue, class Operand = BFloat16, bool VariesK = false>
int stress(const char* name, const Memory& memory) {
  using Mainloop = mainloop::Hopper<Config, Operand, MajorA, MajorB, Epilogue::kAccumulators, RandomDelays>;
  using Scheduler = std::conditional_t<VariesK, VaryingK<Mainloop>, scheduler::Persistent<Mainloop>>;
  using Tile = typename Mainloop::OutputTile;
  Tally tally{name, memory};
  const auto run = [&](const Problem& problem, const Epilogue& epilogue, int blocks, int split) {
    tally.run<kernel::HopperKernel<Mainloop, Scheduler, Epilogue>, VariesK>(problem, epilogue, blocks,
                                                                            {.cluster = split});
  };

  for (int k_tiles = 0; k_tiles <= std::min(2 * Config::kStages + 1, kPitch / Tile::kK); ++k_tiles) {
    for (const auto [rows, columns] :
         std::initializer_list<std::pair<int, int>>{{1, 1}, {3, 1}, {1, 3}, {2, 2}, {3, 3}, {5, 3}}) {
      const int cluster_tiles = ceil_div(rows, Config::Cluster::kM) * ceil_div(columns, Config::Cluster::kN);
      bool has_extras = std::is_same_v<Epilogue, epilogue::Linear<>> && !VariesK;
      for (const Epilogue& epilogue : variants(memory, Epilogue())) {
        const Problem problem =
            make_problem<Mainloop>(memory, rows * Tile::kM - 3, columns * Tile::kN - 8,
                                   std::max(k_tiles * Tile::kK - 5, 0), std::exchange(has_extras, false));
        for (int tiles_a_block = 1; tiles_a_block <= std::min(3, cluster_tiles); ++tiles_a_block)
          run(problem, epilogue, ceil_div(cluster_tiles, tiles_a_block) * Mainloop::kMulticastSize, 1);
        if (Mainloop::kCanSplitInCluster && !VariesK) run(problem, epilogue, cluster_tiles, 2 + tally.runs % 7);
      }
    }
  }
  return tally.report();
}

constexpr int kGroups = 5;
constexpr int kWeightStep = 8;  // each group's weight begins so many rows after the one before

// Each group has its own rows, and its own weight.
template <class Epilogue>
Parts<Epilogue> divide_rows(Problem& problem, const Epilogue& epilogue, const std::vector<int>& bounds) {
  problem.m = bounds.back();
  problem.b.batch_stride = problem.b2.batch_stride = kWeightStep * problem.b.row_stride;
  Parts<Epilogue> parts;
  for (int group = 0; group < kGroups; ++group) {
    const int begin = bounds[group];
    Problem part = problem.part({0, begin, group * kWeightStep}, bounds[group + 1] - begin, problem.n);
    if (problem.groups.gathered_rows != nullptr) part.a = problem.a, part.groups.gathered_rows += begin;
    parts.emplace_back(part, epilogue::part_from(epilogue, {0, begin, 0}));
  }
  return parts;
}

// Each group has its own part of K, and its own rows of every matrix of the epilogue.
template <class Epilogue>
Parts<Epilogue> divide_k(Problem& problem, Epilogue& epilogue, const std::vector<int>& bounds) {
  problem.k = bounds.back();
  Epilogue::Operands::for_each(epilogue, [&](Matrix& matrix) { matrix.batch_stride = problem.m * matrix.row_stride; });
  Parts<Epilogue> parts;
  for (int group = 0; group < kGroups; ++group) {
    Problem part = problem;
    part.k = bounds[group + 1] - bounds[group];
    part.a = problem.a.from(0, bounds[group]);
    part.b = problem.b.from(0, bounds[group]);
    parts.emplace_back(part, epilogue::part_from(epilogue, {0, group * problem.m, 0}));
  }
  return parts;
}

// Groups of random sizes, a third of them empty, on grids of a few clusters. An MN-major A has its K divided.
template <class Config, Major MajorA, Major MajorB, class Epilogue>
int stress_grouped(const char* name, const Memory& memory) {
  constexpr Grouping kSide = MajorA == Major::K ? Grouping::Rows : Grouping::K;
  using Mainloop =
      mainloop::Hopper<kernels::Lean<Config>, BFloat16, MajorA, MajorB, Epilogue::kAccumulators, RandomDelays>;
  using Kernel =
      kernel::HopperKernel<Mainloop, scheduler::Grouped<Mainloop, kSide, typename Config::Cluster>, Epilogue>;
  constexpr int kLargest = kPitch / kGroups;
  Tally tally{name, memory};
  while (tally.runs < 600) {
    for (Epilogue epilogue : variants(memory, Epilogue())) {
      std::vector<int> bounds{0};
      while (bounds.size() <= kGroups)
        bounds.push_back(bounds.back() + std::max(std::rand() % (kLargest * 3 / 2) - kLargest / 2, 0));
      if (bounds.back() == 0 || !epilogue::can_use_tma(epilogue, {1, 1, 8}, DataType::BFloat16)) continue;
      require(cudaMemcpy(memory.ends, &bounds[1], kGroups * sizeof(int), cudaMemcpyHostToDevice));
      Problem problem = make_problem<Mainloop>(memory, 1 + std::rand() % kLargest, 8 + std::rand() % 70 * 8,
                                               1 + std::rand() % 900, false);
      problem.batch = kGroups;
      problem.groups = {kSide, kGroups, memory.ends, false, Kernel::kGathers ? memory.gathered_rows : nullptr};
      const auto parts =
          kSide == Grouping::Rows ? divide_rows(problem, epilogue, bounds) : divide_k(problem, epilogue, bounds);
      tally.run<Kernel>(problem, epilogue, (1 + std::rand() % 4) * Mainloop::kMulticastSize, {}, parts);
    }
  }
  return tally.report();
}

}  // namespace

#define RUN(function, Config, a, b, ...) \
  function<kernels::Config, Major::a, Major::b, epilogue::__VA_ARGS__>(#Config " " #a " " #b " " #__VA_ARGS__, memory)
#define STRESS(...) RUN(stress, __VA_ARGS__)
#define STRESS_SWAPPED(...) RUN(stress_swapped, __VA_ARGS__)
#define STRESS_GROUPED(...) RUN(stress_grouped, __VA_ARGS__)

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
  require(cudaMalloc(&memory.indices, kElements / 8));
  require(cudaMalloc(&memory.scales, kPitch * sizeof(float)));
  fill_metadata<<<kElements / 8 / 256, 256>>>(memory.indices, memory.scales);
  require(cudaMalloc(&memory.ends, kGroups * sizeof(int)));
  require(cudaMalloc(&memory.gathered_rows, kPitch * sizeof(int)));
  fill_rows<<<kPitch / 256, 256>>>(memory.gathered_rows);
  // One kernel for each arrangement of roles, barriers and buffers.
  using Sparse = Packed<Packing::Sparse, BFloat16>;
  using Int8 = Packed<Packing::Int8, BFloat16>;
  const int failures = STRESS_SWAPPED(Swapped64, K, K, Linear<>) + STRESS_SWAPPED(Swapped128, MN, MN, Linear<>) +
                       STRESS_SWAPPED(Swapped128PingPong, K, K, Gated) + STRESS_SWAPPED(Swapped192, K, MN, Linear<>) +
                       STRESS_SWAPPED(SwappedBackward, K, MN, ActivationBackward<true>) +
                       STRESS(Cooperative128x256Cluster2, K, K, Linear<>) + STRESS(Backward128x192, K, MN, Linear<>) +
                       STRESS(PingPong128x128, MN, MN, Linear<>) + STRESS(Cooperative192x96, MN, MN, Linear<>) +
                       STRESS(Cooperative128x64, K, K, Linear<>) + STRESS(Cooperative16x32, K, K, Linear<>) +
                       STRESS(PingPong128x128, K, K, Gated) + STRESS(Cooperative64x64, K, K, Gated) +
                       STRESS(Backward128x128, K, MN, ActivationBackward<false>) +
                       STRESS(Cooperative64x64, K, MN, ActivationBackward<true>) +
                       STRESS(Sparse256x128Cluster4, K, K, Linear<>, Sparse) +
                       STRESS(Sparse256x128Cluster2, K, K, Linear<>, Sparse) +
                       STRESS(Packed128x128, K, K, Linear<>, Sparse) + STRESS(Packed64x128, K, K, WeightScaled, Int8) +
                       STRESS(PingPong128x128, K, K, Linear<>, BFloat16, true) +
                       STRESS(Cooperative64x64, K, K, Linear<>, BFloat16, true) +
                       STRESS_GROUPED(Gathering<kernels::Cooperative128x256Alone>, K, K, Gated) +
                       STRESS_GROUPED(Gathering<kernels::Cooperative16x64>, K, K, Gated) +
                       STRESS_GROUPED(Cooperative128x256Across, K, K, Linear<>) +
                       STRESS_GROUPED(Backward128x128Across, K, MN, ActivationBackward<true>) +
                       STRESS_GROUPED(PingPong128x192Cluster2, MN, MN, Linear<>);
  return failures == 0 ? 0 : 1;
}
