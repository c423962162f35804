// Puts the reason for a plan into words.
#pragma once

#include <optional>
#include <sstream>
#include <string>

#include "warpgemm/plan/last_wave.h"

namespace warpgemm::plan {

struct Explanation {
  std::optional<Kernel> kernel;  // none if ATen runs
  std::string reason;
  std::optional<std::string> source;  // that was generated for a user's formula
};

// Such as wgmma_bf16_kk_128x256_2x1_cooperative.
inline std::string kernel_name(const Kernel& kernel) {
  const auto letter = [](Major major, char other) { return major == Major::K ? 'k' : other; };
  std::ostringstream text;
  text << kernel.instruction;
  if (kernel.loop != MainLoop::Hopper) text << "_sm" << static_cast<int>(kernel.arch);
  text << '_' << (kernel.rounds_to_tf32 ? "tf32" : name_of(kernel.type)) << '_'
       << (kernel.loads_unaligned ? "any" : std::string{letter(kernel.major_a, 'm'), letter(kernel.major_b, 'n')})
       << '_' << kernel.tile_m << 'x' << kernel.tile_n;
  if (kernel.loop == MainLoop::Hopper) {
    text << '_' << kernel.cluster_m << 'x' << kernel.cluster_n
         << (kernel.schedule == Schedule::PingPong ? "_pingpong" : "_cooperative")
         << (kernel.has_runtime_tile() ? "_swapped" : "");
  }
  if (kernel.has_limits) text << "_limited";
  if (kernel.grouping != Grouping::None) text << (kernel.gathers ? "_gathering" : "_grouped");
  if (kernel.loads_words) text << "_words";
  if (kernel.packing != Packing::None) {
    text << '_' << name_of(kernel.packing);
  } else if (kernel.epilogue != "linear") {
    text << '_' << kernel.epilogue;
  }
  if (size_of(kernel.type) == 1 && size_of(kernel.results) == 2) text << "_to_" << name_of(kernel.results);
  return text.str();
}

inline std::string product_name(const Problem& problem) {
  std::string name(name_of(problem.a.type));
  return problem.packing == Packing::None ? name : name.append(" ").append(name_of(problem.packing));
}

inline std::string why_chosen(const Launches& launches, const Problem& problem, const Device& device) {
  const Plan& plan = launches.first;
  const std::int64_t tiles = tile_count(plan.instance(), launches.first_part(problem));
  std::ostringstream text;
  text << "the lowest estimated time for ";
  if (problem.batch != 1) text << problem.batch << " of ";
  text << "M=" << problem.m << ", N=" << problem.n << ", K=" << problem.k << ": " << tiles
       << (tiles == 1 ? " tile" : " tiles") << " on " << device.sm_count << " SMs";
  if (const int parts = plan.split_k.parts(); parts > 1) {
    text << ", each with its K split among " << parts << " blocks";
  }
  if (plan.kernel->loop == MainLoop::DotProduct) text << "; the output is so thin that each element is a dot product";
  if (plan.kernel->loads_unaligned) text << "; operands are read element by element";
  if (plan.realigns[0]) text << "; the first operand is unaligned or transposed for this kernel, and is copied first";
  if (plan.realigns[1]) text << "; the second operand is unaligned or transposed for this kernel, and is copied first";
  if (launches.last_wave.kernel != nullptr) {
    const Problem rest = launches.last_part(problem);
    text << "; the last " << (rest.m < problem.m ? rest.m : rest.n) << (rest.m < problem.m ? " rows" : " columns")
         << " would leave a wave mostly idle, and get a second launch, of "
         << kernel_name(launches.last_wave.instance());
  }
  return text.str();
}

inline std::string why_refused(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine,
                               const Request& request) {
  std::ostringstream text;
  text << "no kernel";
  if (request.op_class) text << " of op_class " << name_of(*request.op_class);
  if (request.arch && request.arch != kAtenProducts) text << " for arch Sm" << static_cast<int>(*request.arch);
  text << " can run this " << product_name(problem) << " product on compute capability "
       << capability_text(machine.device.capability) << ". ";

  std::string able;
  for (std::size_t code = 0; code < kOpClassNames.size(); ++code) {
    const Plan other = choose(problem, epilogue, machine, {.op_class = static_cast<OpClass>(code)});
    if (other.kernel == nullptr) continue;
    able.append(able.empty() ? "" : ", ").append(kOpClassNames.at(code));
    able += " (Sm" + std::to_string(static_cast<int>(other.kernel->arch)) + ")";
  }
  return text.str() + (able.empty() ? "No class can: leave op_class as None, outside use_arch, and ATen runs it"
                                    : "These can: " + able);
}

inline std::string why_atens(const Machine& machine, const Request& request) {
  if (request.arch == kAtenProducts) return "use_aten_products() asks for that";
  if (machine.measured != nullptr) return "`python -m warpgemm tune` has not found ours faster for such a product";
  return "ours have not been measured on compute capability " + capability_text(machine.device.capability) +
         " with this build; `python -m warpgemm tune` measures them";
}

inline Explanation explain(const Launches& launches, const Problem& problem, const EpilogueSummary& epilogue,
                           const Machine& machine, const Request& request = {}) {
  const std::string capability = capability_text(machine.device.capability);
  switch (launches.first.outcome) {
    case Outcome::Kernel:
      return {.kernel = launches.first.instance(), .reason = why_chosen(launches, problem, machine.device)};
    case Outcome::Refused: return {.reason = why_refused(problem, epilogue, machine, request)};
    case Outcome::NoKernel:
      return {.reason =
                  "ATen runs: there is no " + product_name(problem) + " kernel for compute capability " + capability};
    case Outcome::NotBuilt:
      return {.reason = "ATen runs: this build has no kernel for compute capability " + capability +
                        ". Rebuild warpgemm with TORCH_CUDA_ARCH_LIST=" + capability};
    case Outcome::Aten:
      return {.reason = "ATen runs the product, and our passes the rest: " + why_atens(machine, request)};
  }
  return {};
}

}  // namespace warpgemm::plan
