// Chooses the kernel for a problem: a pure function of the problem, the device and what was compiled.
#pragma once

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

namespace warpgemm::plan {

// A realigned copy's rows start on cache lines.
inline constexpr int kRealignedRowBytes = 128;

struct Machine {
  Device device;
  std::span<const Target> build;
  std::span<const Kernel> kernels;
};

enum class Outcome : std::uint8_t {
  Kernel,    // one of ours runs
  Refused,   // the request cannot be met
  NoKernel,  // there is none for this dtype on this GPU
  NotBuilt,  // there is one, but not in this build
  Slower,    // there is one, but the vendor's library is far faster on this GPU
};

struct Plan {
  Outcome outcome = Outcome::NoKernel;
  const Kernel* kernel = nullptr;
  bool realigns_a = false, realigns_b = false;  // copied first, to the kernel's major
  double cycles = 0;                            // estimated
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
  if (!request.arch) return true;
  const arch::Features asked = arch::features_of(*request.arch);
  return asked.capability() <= device.capability && has_instructions(asked, kernel) &&
         kernel.shared_bytes <= asked.shared_bytes();
}

// How an operand can be read.
struct Access {
  Major major;
  bool is_vector;  // else only a gathering kernel reads it as it is, and `major` is what a realigned copy would have

  static Access of(const Matrix& operand, Extent extent) {
    if (const std::optional<Major> major = vector_major(operand, extent)) return {.major = *major, .is_vector = true};
    const bool along_rows = operand.row_stride == 1 && operand.column_stride != 1;
    return {.major = along_rows ? Major::MN : Major::K, .is_vector = false};
  }

  [[nodiscard]] bool suits(const Kernel& kernel, Major wanted) const {
    return kernel.gathers || kernel.takes_transposed_copies || major == wanted;
  }
  [[nodiscard]] bool needs_copy(const Kernel& kernel, Major wanted) const {
    return !kernel.gathers && (!is_vector || major != wanted);
  }
};

// Lower is better. The newest instructions that the GPU has win whatever the size, so that a model's precision and
// kernel family do not change with its batch; the estimate chooses only among those.
inline int rank(const Kernel& kernel) {
  if (kernel.op_class == OpClass::Simt) return 3;
  if (kernel.op_class == OpClass::WmmaTensorOp) return 2;
  return kernel.arch < Arch::Sm80 ? 1 : 0;
}

inline Plan choose(const Gemm& gemm, const Machine& machine, const Request& request = {}) {
  const Device& device = machine.device;
  const bool forced = request.op_class || request.arch;
  if (!forced && arch::features_of(device.capability).has_tcgen05()) return {.outcome = Outcome::Slower};

  const std::optional<Target> loaded = loaded_target(device, machine.build);
  const Access a = Access::of(gemm.a, gemm.a_extent());
  const Access b = Access::of(gemm.b, gemm.b_extent());
  Plan best{.outcome = forced ? Outcome::Refused : Outcome::NoKernel};
  for (const Kernel& kernel : machine.kernels) {
    if (kernel.type != gemm.a.type || !satisfies(kernel, request, device)) continue;
    if (!a.suits(kernel, kernel.major_a) || !b.suits(kernel, kernel.major_b)) continue;
    if (!can_run(kernel, device, loaded)) {
      const Target native{.capability = device.capability, .is_ptx = false};
      if (best.outcome == Outcome::NoKernel && can_run(kernel, device, native)) best.outcome = Outcome::NotBuilt;
      continue;
    }

    Plan plan{.outcome = Outcome::Kernel,
              .kernel = &kernel,
              .realigns_a = a.needs_copy(kernel, kernel.major_a),
              .realigns_b = b.needs_copy(kernel, kernel.major_b),
              .cycles = kernel_cycles(kernel, gemm, device)};
    if (plan.realigns_a) plan.cycles += realign_cycles(gemm.a, gemm.a_extent(), device);
    if (plan.realigns_b) plan.cycles += realign_cycles(gemm.b, gemm.b_extent(), device);
    if (best.kernel == nullptr || std::pair(rank(kernel), plan.cycles) < std::pair(rank(*best.kernel), best.cycles))
      best = plan;
  }
  return best;
}

}  // namespace warpgemm::plan
