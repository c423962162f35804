// Binds the kernel table and the cost model. It needs none of PyTorch.
#include "python/table.h"

#include <pybind11/stl.h>

#include <map>
#include <string>
#include <vector>

#include "kernels/table.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {
namespace {

namespace py = pybind11;
using plan::Kernel;

using Choice = std::tuple<std::size_t, int, int, int, int, int>;  // a kernel's index, its SplitK and its RuntimeTile

NamedRates default_rates() {
  NamedRates named;
  for (const auto& [name, rate] : plan::kRateNames) named.emplace(name, plan::Rates{}.*rate);
  return named;
}

plan::Rates rates_from(const NamedRates& named) {
  plan::Rates rates;
  for (const auto& [name, rate] : plan::kRateNames) rates.*rate = named.at(std::string(name));
  return rates;
}

// A GPU's SMs and shared memory, and the compute capability and form of the code that it runs.
using Code = std::tuple<int, int, int, bool>;

// The cycles that the planner estimates, with these rates, for each way to run an aligned product on the GPU's newest
// main loop: one of the epilogue, types and layouts of the kernel with index `like`.
std::map<Choice, double> estimates(const std::tuple<int, int, int>& size, std::size_t like, bool is_activated,
                                   int extra_tiles, bool sums_rows, const Code& code, const NamedRates& rates) {
  const auto [sm_count, shared_bytes, capability, is_ptx] = code;
  const plan::Target target{.capability = capability, .is_ptx = is_ptx};
  const plan::Measurements measured{.rates = rates_from(rates)};
  plan::Machine machine{.device = {.capability = capability, .sm_count = sm_count, .shared_bytes = shared_bytes},
                        .build = std::span(&target, 1),
                        .kernels = kernels::table(),
                        .measured = &measured};
  const bool has_wgmma = !is_ptx && arch::features_of(capability).has_wgmma();

  if (like >= machine.kernels.size()) throw py::value_error("warpgemm: there is no kernel " + std::to_string(like));
  const Kernel& kind = machine.kernels[like];
  const auto [m, n, k] = size;
  const auto operand = [&](std::int64_t rows, Major major, DataType type) {
    const bool along_k = major == Major::K;
    const auto pitch = round_up<std::int64_t>(along_k ? k : rows, kVectorBytes);
    return Matrix{.type = type, .row_stride = along_k ? pitch : 1, .column_stride = along_k ? 1 : pitch};
  };
  const Problem problem{
      .m = m,
      .n = n,
      .k = k,
      .a = operand(m, kind.major_a, kind.type),
      .b = operand(n, kind.major_b,
                   kind.packing > Packing::Sparse && size_of(kind.type) == 2 ? DataType::Int8 : kind.type),
      .row_sums = {.data = sums_rows ? &machine : nullptr},  // never read
      .packing = kind.packing};
  const plan::EpilogueSummary epilogue{.name = kind.epilogue,
                                       .results = kind.results,
                                       .accumulators = kind.tile_n / kind.output_columns,
                                       .extra_tiles = extra_tiles,
                                       .activation = is_activated ? Activation::Gelu : Activation::None,
                                       .only_scales = !is_activated && extra_tiles == 0};
  std::map<Choice, double> cycles;
  plan::each_plan(problem, epilogue, machine, {}, [&](const plan::Plan& plan) {
    const bool is_newest = has_wgmma ? plan.kernel->loop == plan::MainLoop::Hopper
                                     : plan::rank(*plan.kernel, problem, machine.device, {}) == 0 &&
                                           plan.kernel->op_class == OpClass::TensorOp;
    if (!is_newest) return;
    cycles[{plan.kernel - machine.kernels.data(), plan.split_k.cluster, plan.split_k.workspace, plan.tile.rows,
            plan.tile.cluster_m, plan.tile.cluster_n}] = plan.cycles;
  });
  return cycles;
}

}  // namespace

plan::Measurements measurements_from(const NamedRates& rates, const NamedWins& wins) {
  plan::Measurements measured{.rates = rates_from(rates)};
  for (std::size_t kind = 0; kind < measured.wins.bands.size(); ++kind)
    measured.wins.bands.at(kind) = wins.at(std::string(plan::kProductKindNames.at(kind)));
  return measured;
}

void bind_table(py::module_& module) {
  py::class_<Kernel>(module, "_Kernel")
      .def_property_readonly("name", plan::kernel_name)
      .def_property_readonly("dtype",
                             [](const Kernel& kernel) { return kernel.rounds_to_tf32 ? "tf32" : name_of(kernel.type); })
      .def_property_readonly("a_is_k_major", [](const Kernel& kernel) { return kernel.major_a == Major::K; })
      .def_property_readonly("b_is_k_major", [](const Kernel& kernel) { return kernel.major_b == Major::K; })
      .def_property_readonly("tile", tile_of)
      .def_readonly("op_class", &Kernel::op_class)
      .def_readonly("arch", &Kernel::arch)
      .def_readonly("takes_transposed_copies", &Kernel::takes_transposed_copies)
      .def_readonly("instruction", &Kernel::instruction)
      .def_readonly("epilogue", &Kernel::epilogue)
      .def_property_readonly("packing", [](const Kernel& kernel) { return name_of(kernel.packing); })
      .def_readonly("is_lean", &Kernel::is_lean)
      .def_property_readonly("results", [](const Kernel& kernel) { return name_of(kernel.results); })
      .def_readonly("can_split_in_cluster", &Kernel::can_split_in_cluster)
      .def_readonly("can_split_in_workspace", &Kernel::can_split_in_workspace)
      .def_readonly("loads_unaligned", &Kernel::loads_unaligned)
      .def_readonly("has_limits", &Kernel::has_limits)
      .def_property_readonly("is_grouped", [](const Kernel& kernel) { return kernel.grouping != Grouping::None; })
      .def_readonly("loads_words", &Kernel::loads_words)
      .def("runs_on",
           [](const Kernel& kernel, int capability, int shared_bytes) {
             const plan::Device device{.capability = capability, .shared_bytes = shared_bytes};
             return plan::can_run(kernel, device, plan::loaded_target(device, kernels::build_targets()));
           })
      .def_property_readonly("has_activations",
                             [](const Kernel& kernel) { return kernel.activations != epilogue::ActivationSet::None; })
      .def_readonly("fewest_rows", &Kernel::fewest_rows)
      .def_readonly("row_step", &Kernel::row_step)
      .def_readonly("stages", &Kernel::stages)
      .def_readonly("shared_bytes", &Kernel::shared_bytes);
  module.def("_kernels", [] { return std::vector(kernels::table().begin(), kernels::table().end()); });
  module.def("_build_targets", [] {
    std::vector<std::tuple<int, bool>> targets;
    for (const plan::Target& target : kernels::build_targets()) targets.emplace_back(target.capability, target.is_ptx);
    return targets;
  });
  module.def("_rates", default_rates);
  module.def("_estimates", estimates);
  module.attr("_PRODUCT_KINDS") = py::tuple(py::cast(plan::kProductKindNames));
  module.attr("_BAND_ROWS") = py::tuple(py::cast(plan::kBandRows));
}

}  // namespace warpgemm::ops
