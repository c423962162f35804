// Chooses the kernel for a problem: a pure function of the problem, the device and what was compiled.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/problem.h"
#include "warpgemm/plan/cost.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/kernel.h"
#include "warpgemm/plan/request.h"
#include "warpgemm/plan/runtime_tiles.h"
#include "warpgemm/plan/wins.h"

namespace warpgemm::plan {

// A realigned copy's rows start on cache lines.
inline constexpr int kRealignedRowBytes = 128;

// What has been measured on one GPU.
struct Measurements {
  Rates rates;
  Wins wins;
};

struct Machine {
  Device device;
  std::span<const Target> build;
  std::span<const Kernel> kernels;
  const Measurements* measured = nullptr;

  [[nodiscard]] Wins wins() const {
    if (measured != nullptr) return measured->wins;
    const std::optional<Target> loaded = loaded_target(device, build);
    return presumed_wins(device.capability,
                         loaded && !loaded->is_ptx && arch::features_of(loaded->capability).has_wgmma());
  }

  // Nothing that is measured may change the results of a batch-invariant call.
  [[nodiscard]] const Rates& rates(const Request& request) const {
    static constexpr Rates kBuiltIn;
    return measured != nullptr && !request.batch_invariant ? measured->rates : kBuiltIn;
  }
};

enum class Outcome : std::uint8_t {
  Kernel,    // one of ours runs
  Refused,   // the request cannot be met
  NoKernel,  // there is none for this dtype on this GPU
  NotBuilt,  // there is one, but not in this build
  Aten,      // ATen's product is asked for, or ours is not known to be faster
};

// One of a product's operands, the second pair included.
struct Operand {
  Matrix Problem::* matrix;
  bool is_a;

  [[nodiscard]] Extent extent(const Problem& problem) const { return is_a ? problem.a_extent() : problem.b_extent(); }
  [[nodiscard]] Major major(const Kernel& kernel) const { return is_a ? kernel.major_a : kernel.major_b; }
};

inline constexpr std::array<Operand, 4> kOperands = {
    {{&Problem::a, true}, {&Problem::b, false}, {&Problem::a2, true}, {&Problem::b2, false}}};

struct Plan {
  Outcome outcome = Outcome::NoKernel;
  const Kernel* kernel = nullptr;
  SplitK split_k;
  RuntimeTile tile;                               // if the kernel has one
  std::array<bool, kOperands.size()> realigns{};  // copied first, to the kernel's major
  double cycles = 0;                              // estimated

  [[nodiscard]] Kernel instance() const { return kernel->with(tile); }
};

// Whether an architecture has the kernel's instructions.
inline bool has_instructions(const arch::Features& features, const Kernel& kernel) {
  if (kernel.loop == MainLoop::Hopper) return features.has_wgmma();
  return features.arch >= kernel.arch;
}

// Whether the device has the kernel's shared memory, and the code that it loads has the kernel's body.
inline bool can_run(const Kernel& kernel, const Device& device, std::optional<Target> loaded) {
  if (!loaded || kernel.shared_bytes > device.shared_bytes) return false;
  return has_instructions(arch::features_of(loaded->capability), kernel) &&
         (kernel.loop != MainLoop::Hopper || !loaded->is_ptx);
}

inline bool satisfies(const Kernel& kernel, const Request& request, const Device& device) {
  if (request.op_class && kernel.op_class != *request.op_class) return false;
  if (kernel.rounds_to_tf32 && !request.allows_tf32 && !request.op_class) return false;
  // Alignment must not change the instruction.
  if (request.batch_invariant && kernel.loads_unaligned) return false;
  if (!request.arch || request.arch == kAtenProducts) return true;
  const arch::Features asked = arch::features_of(*request.arch);
  return asked.capability() <= device.capability && has_instructions(asked, kernel) &&
         kernel.shared_bytes <= asked.shared_bytes();
}

// How an operand can be read.
struct Access {
  Major major;
  // Otherwise only a kernel with narrower loads reads it in place, and `major` is that of a realigned copy.
  bool is_vector;
  bool has_mn_major_words = false;

  static Access of(const Matrix& operand, Extent extent) {
    if (const std::optional<Major> major = vector_major(operand, extent)) return {.major = *major, .is_vector = true};
    const bool along_rows = operand.row_stride == 1 && operand.column_stride != 1;
    return {.major = along_rows ? Major::MN : Major::K,
            .is_vector = false,
            .has_mn_major_words = has_aligned_rows(operand.transposed(), extent.transposed(), kWordBytes)};
  }

  [[nodiscard]] bool suits(const Kernel& kernel, Major wanted) const {
    return kernel.loads_unaligned || kernel.takes_transposed_copies || major == wanted;
  }
  [[nodiscard]] bool needs_copy(const Kernel& kernel, Major wanted) const {
    if (kernel.loads_unaligned || (kernel.loads_words && has_mn_major_words)) return false;
    return !is_vector || major != wanted;
  }
};

// Whether it can read the problem's further terms and stacked weights where they lie.
inline bool reads_terms_and_stack(const Kernel& kernel, const Problem& problem) {
  if (!problem.has_terms_or_stack()) return true;
  const auto is_readable = [&](const Matrix& operand, int rows, int k, Major major) {
    return !operand || vector_major(operand, {problem.batch, rows, k}) == major;
  };
  bool reads = (kernel.takes_terms || problem.terms[0].k == 0) && problem.k > 0;
  for (const Term& term : problem.terms) {
    reads = reads && is_readable(term.a, problem.m, term.k, kernel.major_a) &&
            is_readable(term.b, problem.n, term.k, kernel.major_b) &&
            is_readable(term.b2, problem.n, term.k, kernel.major_b);
  }
  if (!problem.stack) return reads;
  reads = reads && kernel.takes_stack;
  for (int weight = 1; weight < WeightStack::kWeights; ++weight)
    reads = reads && (problem.stack.rows.at(weight) == 0 || problem.stack.first_row(weight) % kernel.tile_n == 0);
  for (const Matrix& weight : {problem.b, problem.stack.below[0], problem.stack.below[1]})
    reads = reads && is_readable(weight, problem.n, problem.k, kernel.major_b);
  return reads;
}

// Lower is better, and the estimate chooses only among the kernels of the best rank. wgmma and mma.sync come before
// WMMA, and that before SIMT, whatever the size, so that a model's precision and kernel family do not change with its
// batch. Within a class, newer instructions come first. Those from Sm80 on share a rank, unless the request is for
// batch invariance: kernels with one instruction add each sum's terms in one order.
//
// The exception is a thin output, which would leave most of any tile empty. There the dot-product kernel competes too.
inline int rank(const Kernel& kernel, const Problem& problem, const Device& device, const Request& request) {
  constexpr int kOfClass = 1000, kThin = 4;
  if (kernel.loop == MainLoop::DotProduct) {
    const bool is_thin = std::min(problem.m, problem.n) <= kThin && tile_count(kernel, problem) <= kMaxExtent;
    return is_thin && device.capability >= static_cast<int>(Arch::Sm80) && !request.insists() ? 0 : 3 * kOfClass;
  }
  const int age = request.batch_invariant || kernel.arch < Arch::Sm80
                      ? arch::kArchitectures.back().capability() - static_cast<int>(kernel.arch)
                      : 0;
  if (kernel.op_class == OpClass::Simt) return (2 * kOfClass) + age;
  return (kernel.op_class == OpClass::WmmaTensorOp ? kOfClass : 0) + age;
}

// Calls `use` with each split of K that is worth an estimate: none, and those that still fit one wave. Any split
// changes the order of the sum.
template <class Use>
void each_split(const Kernel& kernel, const Problem& problem, const EpilogueSummary& epilogue, const Device& device,
                const Request& request, Use use) {
  const bool can_use_workspace = kernel.can_split_in_workspace && problem.batch == 1 && !problem.a2 &&
                                 !problem.has_terms_or_stack() && problem.a.type != DataType::Int8;
  if (const std::optional<SplitK> asked = request.split_k) {
    if ((asked->cluster == 1 || kernel.can_split_in_cluster) && (asked->workspace == 1 || can_use_workspace))
      use(*asked);
    return;
  }
  use(SplitK{});
  if (request.batch_invariant || !request.allows_split_k) return;
  const std::int64_t tiles = std::max<std::int64_t>(tile_count(kernel, problem), 1);
  const int most_parts = problem.k_tiles(kernel.tile_k) / 2;
  const auto room = [&](int size) {
    return static_cast<int>(arch::sms_in_clusters(device.sm_count, size) / size / tiles);
  };
  // A fused epilogue stays in the product's kernel, unless the output is too small to fill the GPU in any other way.
  const int fewest = epilogue.only_scales ? 2 : 4 * SplitK::kLargestCluster;
  if (const int count = std::min(room(1), most_parts); can_use_workspace && count >= fewest)
    use(SplitK{.workspace = count});
  const int largest = std::min(kernel.can_split_in_cluster ? SplitK::kLargestCluster : 1, most_parts);
  for (int size = 2; size <= largest && room(size) > 0; ++size) use(SplitK{.cluster = size});
}

// Calls `use` with each plan that can run the product and meets the request, and its estimate. Returns whether some
// other kernel would have, in a build for this device.
template <class Use>
bool each_plan(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine, const Request& request,
               Use use) {
  const Device& device = machine.device;
  const std::optional<Target> loaded = loaded_target(device, machine.build);
  std::array<Access, kOperands.size()> access{};
  for (std::size_t i = 0; i < access.size(); ++i)
    access.at(i) = Access::of(problem.*kOperands.at(i).matrix, kOperands.at(i).extent(problem));
  const Rates& rates = machine.rates(request);
  const CostModel cost(problem, epilogue, device, rates);
  const auto product_cycles = [&](const Kernel& kernel, SplitK split) {
    if (!problem.groups) return cost.product(kernel, split);
    // A group's last tile is half full on average, so the estimates for a few sizes around the mean are averaged.
    constexpr std::array kEighths = {-3, -1, 1, 3};
    const int mean = problem.groups.side == Grouping::Rows ? problem.as_batch().m : problem.as_batch().k;
    double cycles = 0;
    for (const int eighths : kEighths) {
      const Problem equal = problem.as_batch(eighths * std::min(mean, 256) / 8);
      cycles += CostModel(equal, epilogue, device, rates).product(kernel, split) / kEighths.size();
    }
    return cycles;
  };

  bool lacks_build = false;
  for (const Kernel& kernel : machine.kernels) {
    if (kernel.type != problem.a.type || kernel.results != epilogue.results) continue;
    if (kernel.packing != problem.packing || kernel.epilogue != epilogue.name) continue;
    if (kernel.has_limits != problem.has_limits() || kernel.grouping != problem.groups.side) continue;
    if (kernel.gathers != (problem.groups.gathered_rows != nullptr)) continue;
    if (kernel.is_lean && !(epilogue.can_use_tma && contains(kernel.activations, epilogue.activation))) continue;
    if (!access[0].suits(kernel, kernel.major_a) || !access[1].suits(kernel, kernel.major_b)) continue;
    if (!reads_terms_and_stack(kernel, problem) || !satisfies(kernel, request, device)) continue;
    if (!can_run(kernel, device, loaded)) {
      lacks_build = lacks_build || can_run(kernel, device, Target{.capability = device.capability, .is_ptx = false});
      continue;
    }

    Plan plan{.outcome = Outcome::Kernel, .kernel = &kernel};
    double other_passes = problem.row_sums && !kernel.sums_rows
                              ? rates.row_sum_pass * cost.pass(operand_bytes(problem.a, problem.a_extent()))
                              : 0;
    for (std::size_t i = 0; i < access.size(); ++i) {
      const Operand& operand = kOperands.at(i);
      const Matrix& matrix = problem.*operand.matrix;
      plan.realigns.at(i) = (i < 2 || matrix) && access.at(i).needs_copy(kernel, operand.major(kernel));
      if (plan.realigns.at(i)) other_passes += cost.pass(2 * operand_bytes(matrix, operand.extent(problem)));
    }
    const auto estimate = [&](RuntimeTile tile) {
      plan.tile = tile;
      plan.cycles = other_passes + product_cycles(plan.instance(), plan.split_k);
      use(plan);
    };
    each_split(kernel, problem, epilogue, device, request, [&](SplitK split) {
      plan.split_k = split;
      if (!kernel.has_runtime_tile() || request.tile) return estimate(request.tile.value_or(RuntimeTile()));
      each_runtime_tile(kernel, problem, device, estimate);
    });
  }
  return lacks_build;
}

// For integers and packed weights, ATen needs padded or unpacked copies. That pays only beside tcgen05.
inline bool leaves_to_aten(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine,
                           const Request& request) {
  if (request.insists()) return false;
  if (request.arch == kAtenProducts) return true;
  if (request.batch_invariant || !loaded_target(machine.device, machine.build)) return false;
  if (problem.packing != Packing::None || size_of(problem.a.type) == 1 || epilogue.results != problem.a.type)
    return arch::features_of(machine.device.capability).has_tcgen05();
  return !machine.wins().has(problem, epilogue);
}

inline Plan choose(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine,
                   const Request& request = {}) {
  if (leaves_to_aten(problem, epilogue, machine, request)) return {.outcome = Outcome::Aten};

  Plan best;
  const bool lacks_build = each_plan(problem, epilogue, machine, request, [&](const Plan& plan) {
    const auto order = [&](const Plan& of) {
      return std::pair(rank(*of.kernel, problem, machine.device, request), of.cycles);
    };
    if (best.kernel == nullptr || order(plan) < order(best)) best = plan;
  });
  if (best.kernel != nullptr) return best;
  if (request.insists()) return {.outcome = Outcome::Refused};
  return {.outcome = lacks_build ? Outcome::NotBuilt : Outcome::NoKernel};
}

}  // namespace warpgemm::plan
