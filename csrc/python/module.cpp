// The Python module `warpgemm._C`: the enums, the modes and the plan.
// The ops themselves are in libwarpgemm.so, which needs no Python.
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <vector>

#include "kernels/table.h"
#include "python/table.h"
#include "torch/cuda_ops.h"
#include "torch/gpu.h"
#include "torch/modes.h"
#include "torch/public_ops.h"

namespace warpgemm::ops {
namespace {

namespace py = pybind11;
using plan::Explanation;
using plan::Kernel;

void bind_enums(py::module_& module) {
  py::native_enum<OpClass>(module, "OpClass", "enum.IntEnum", "The family of instructions that multiplies.")
      .value("Simt", OpClass::Simt, "One thread's fused multiply-add, without tensor cores.")
      .value("TensorOp", OpClass::TensorOp, "Tensor cores through mma.sync, or wgmma on Hopper.")
      .value("WmmaTensorOp", OpClass::WmmaTensorOp, "Tensor cores through the WMMA instructions.")
      .value("SparseTensorOp", OpClass::SparseTensorOp, "Tensor cores on a 2:4 sparse weight.")
      .finalize();
  py::native_enum<Arch>(module, "Arch", "enum.IntEnum", "A GPU architecture, as 10 * major + minor compute capability.")
      .value("Sm50", Arch::Sm50, "Maxwell.")
      .value("Sm60", Arch::Sm60, "Pascal: P100.")
      .value("Sm61", Arch::Sm61, "Pascal: GTX 10, P4 and P40.")
      .value("Sm70", Arch::Sm70, "Volta: V100.")
      .value("Sm72", Arch::Sm72, "Volta: Jetson Xavier.")
      .value("Sm75", Arch::Sm75, "Turing: T4 and RTX 20.")
      .value("Sm80", Arch::Sm80, "Ampere: A100 and A30.")
      .value("Sm86", Arch::Sm86, "Ampere: A10, A40 and RTX 30.")
      .value("Sm89", Arch::Sm89, "Ada: L4, L40 and RTX 40.")
      .value("Sm90", Arch::Sm90, "Hopper: H100 and H200.")
      .value("Sm100", Arch::Sm100, "Blackwell: B200.")
      .value("Sm120", Arch::Sm120, "Blackwell: RTX 50.")
      .finalize();
}

std::string describe_plan(const Explanation& plan) {
  if (!plan.kernel) return plan.reason;
  const Kernel& kernel = *plan.kernel;
  return c10::str(kernel.name(), " (", name_of(kernel.op_class), ", Sm", static_cast<int>(kernel.arch),
                  "): ", plan.reason);
}

// A property of a plan's kernel, which is None where ATen runs.
template <class Getter>
auto of_kernel(Getter getter) {
  return [getter](const Explanation& plan) {
    return plan.kernel ? std::optional(std::invoke(getter, *plan.kernel)) : std::nullopt;
  };
}

void bind_plan(py::module_& module) {
  py::class_<Explanation>(module, "Plan", "Which kernel runs a product, and why.")
      .def_property_readonly("kernel", of_kernel(&Kernel::name), "The kernel's name; None where ATen runs.")
      .def_property_readonly("op_class", of_kernel(&Kernel::op_class), "Its OpClass; None where ATen runs.")
      .def_property_readonly("arch", of_kernel(&Kernel::arch), "The Arch that it is written for; None where ATen runs.")
      .def_property_readonly("tile", of_kernel(tile_of), "A block's (M, N, K); None where ATen runs.")
      .def_property_readonly(
          "instruction", [](const Explanation& plan) { return plan.kernel ? plan.kernel->instruction : "ATen"; },
          "'wgmma', 'wgmma.sp', 'mma.sync', 'mma.sp', 'wmma', 'fma' or 'ATen'.")
      .def_readonly("reason", &Explanation::reason, "Why, in a sentence.")
      .def("__str__", describe_plan)
      .def("__repr__", [](const Explanation& plan) { return "<Plan " + describe_plan(plan) + ">"; });
}

Explanation off_the_gpu(const Tensor& x) {
  return {.reason = "ATen runs: the tensors are on device " + x.device().str() + ", not on a GPU"};
}

Explanation explain(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                    std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                    std::optional<std::int64_t> op_class, bool has_subclass) {
  if (has_subclass || !is_dense(x) || !is_dense(weight)) {
    return {.reason = "ATen runs: F.linear handles tensor subclasses, and sparse and nested tensors"};
  }
  const Call call = linear_call(x, {.weight = weight, .bias = bias},
                                {.residual = residual,
                                 .activation = parse_activation(activation, "linear"),
                                 .out_dtype = out_dtype,
                                 .request = request_for(op_class, std::nullopt, false, "linear")});
  if (!x.is_cuda()) return off_the_gpu(x);
  if (x.is_complex()) return {.reason = "ATen runs: there is no kernel for complex dtypes"};
  return explain_on_cuda(call);
}

Explanation explain_packed(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                           const OptionalTensor& residual, std::int64_t in_features, std::int64_t scheme,
                           std::int64_t group, std::optional<std::string_view> activation,
                           std::optional<at::ScalarType> out_dtype) {
  const PackedCall call = packed_call(x, PackedWeight::decode(values, metadata, scheme, group), in_features, bias,
                                      {.residual = residual,
                                       .activation = parse_activation(activation, "linear"),
                                       .out_dtype = out_dtype,
                                       .request = request_for(std::nullopt, std::nullopt, false, "linear")});
  return x.is_cuda() ? explain_on_cuda(call) : off_the_gpu(x);
}

// The plan for `linear` on a described device and build. Only the tensors' sizes, strides and alignment are read.
Explanation explain_for(const Tensor& x, const Tensor& weight, std::optional<std::string_view> activation,
                        const std::tuple<int, int, int>& device, const std::vector<std::tuple<int, bool>>& build,
                        std::optional<OpClass> op_class, std::optional<Arch> arch, bool batch_invariant) {
  const Call call = linear_call(x, {.weight = weight},
                                {.activation = parse_activation(activation, "linear"),
                                 .request = {.op_class = op_class, .arch = arch, .batch_invariant = batch_invariant}});
  std::vector<plan::Target> targets;
  targets.reserve(build.size());
  for (const auto& [capability, is_ptx] : build) targets.push_back({.capability = capability, .is_ptx = is_ptx});
  const auto [capability, sm_count, shared_bytes] = device;
  return explain_on(call, {.device = {.capability = capability, .sm_count = sm_count, .shared_bytes = shared_bytes},
                           .build = targets,
                           .kernels = kernels::table()});
}

void force(std::optional<std::size_t> index, int split, int slices) {
  force_kernel(index, {.split = split, .slices = slices});
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_enums(module);
  bind_plan(module);
  bind_table(module);
  module.def("_set_modes", torch::wrap_pybind_function(set_modes));
  using py::literals::operator""_a;
  module.def("_explain", torch::wrap_pybind_function(explain), "x"_a, "weight"_a, "bias"_a, "residual"_a,
             "activation"_a, "out_dtype"_a, "op_class"_a, "has_subclass"_a);
  module.def("_explain_packed", torch::wrap_pybind_function(explain_packed));
  const py::none none;
  module.def("_explain_for", torch::wrap_pybind_function(explain_for), "x"_a, "weight"_a, "activation"_a = none,
             py::kw_only(), "device"_a, "build"_a, "op_class"_a = none, "arch"_a = none, "batch_invariant"_a = false);
  module.def("_force_kernel", torch::wrap_pybind_function(force), "index"_a, "split"_a = 1, "slices"_a = 1);
  module.def("_assume_architecture", torch::wrap_pybind_function(assume_architecture));
  module.attr("_ACTIVATIONS") =
      py::tuple(py::cast(std::vector(std::next(kActivationNames.begin()), kActivationNames.end())));
}

}  // namespace warpgemm::ops
