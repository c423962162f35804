// The Python module `warpgemm._C`: the enums, the modes, the plan and the profile.
// The ops themselves are in libwarpgemm.so, which needs no Python.
#include <ATen/PythonTorchFunctionTLS.h>
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/utils/pybind.h>

#include <string>
#include <vector>

#include "kernels/table.h"
#include "ops/introspection.h"
#include "python/formula.h"
#include "python/table.h"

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
  return c10::str(kernel_name(kernel), " (", name_of(kernel.op_class), ", Sm", static_cast<int>(kernel.arch),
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
      .def_property_readonly("kernel", of_kernel(plan::kernel_name), "The kernel's name; None where ATen runs.")
      .def_property_readonly("op_class", of_kernel(&Kernel::op_class), "Its OpClass; None where ATen runs.")
      .def_property_readonly("arch", of_kernel(&Kernel::arch), "The Arch that it is written for; None where ATen runs.")
      .def_property_readonly("tile", of_kernel(tile_of), "A block's (M, N, K); None where ATen runs.")
      .def_property_readonly(
          "instruction", [](const Explanation& plan) { return plan.kernel ? plan.kernel->instruction : "ATen"; },
          "'wgmma', 'wgmma.sp', 'mma.sync', 'mma.sp', 'wmma', 'fma' or 'ATen'.")
      .def_readonly("reason", &Explanation::reason, "Why, in a sentence.")
      .def_readonly("source", &Explanation::source, "The CUDA source that was generated for an epilogue; else None.")
      .def("__str__", describe_plan)
      .def("__repr__", [](const Explanation& plan) { return "<Plan " + describe_plan(plan) + ">"; });
}

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using ActivationName = std::optional<std::string_view>;

Explanation explain_dense(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                          const OptionalTensor& residual, ActivationName activation,
                          std::optional<at::ScalarType> out_dtype, std::optional<std::int64_t> op_class,
                          bool has_subclass) {
  if (has_subclass) return {.reason = "ATen runs: F.linear handles tensor subclasses"};
  return explain({x, bias, residual, activation, out_dtype}, weight, op_class);
}

Explanation explain_layer(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                          const OptionalTensor& residual, std::int64_t in_features, std::int64_t scheme,
                          std::int64_t group, ActivationName activation, std::optional<at::ScalarType> out_dtype) {
  return explain_packed({x, bias, residual, activation, out_dtype}, values, metadata, in_features, scheme, group);
}

Explanation explain_for(const Tensor& x, const Tensor& weight, ActivationName activation,
                        const std::tuple<int, int, int>& device, const std::vector<std::tuple<int, bool>>& build,
                        std::optional<OpClass> op_class, std::optional<Arch> arch, bool batch_invariant) {
  std::vector<plan::Target> targets;
  targets.reserve(build.size());
  for (const auto& [capability, is_ptx] : build) targets.push_back({.capability = capability, .is_ptx = is_ptx});
  const auto [capability, sm_count, shared_bytes] = device;
  return explain_on({.device = {.capability = capability, .sm_count = sm_count, .shared_bytes = shared_bytes},
                     .build = targets,
                     .kernels = kernels::table()},
                    {.x = x, .activation = activation}, weight,
                    {.op_class = op_class, .arch = arch, .batch_invariant = batch_invariant});
}

void force(std::optional<std::size_t> index, int cluster_splits, int workspace_splits, int rows, int cluster_m,
           int cluster_n) {
  force_kernel(index, {.cluster = cluster_splits, .workspace = workspace_splits},
               {.rows = rows, .cluster_m = cluster_m, .cluster_n = cluster_n});
}

void load_profile(std::optional<std::tuple<std::string, NamedRates, NamedWins>> fields) {
  if (!fields) return set_profile(std::nullopt);
  const auto& [gpu, rates, wins] = *fields;
  set_profile(Profile{measurements_from(rates, wins), gpu});
}

// Its identity, and a Code for `_estimates` if the build covers it.
py::tuple describe_gpu(c10::DeviceIndex index) {
  const auto [identity, device, loaded] = summarize_gpu(index);
  if (!loaded) return py::make_tuple(identity, py::none());
  return py::make_tuple(identity,
                        py::make_tuple(device.sm_count, device.shared_bytes, loaded->capability, loaded->is_ptx));
}

// The result of a layer with these `_parameters`; or None if a subclass, a mode or the tracer needs to see the call.
// It is written against Python's own interface, since a layer must cost the host no more than nn.Linear does.
PyObject* call_layer(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  static PyObject* const kWeight = PyUnicode_InternFromString("weight");
  static PyObject* const kBias = PyUnicode_InternFromString("bias");
  const std::span given(arguments, count);
  TORCH_CHECK_TYPE(count == 3, "_call_layer takes the input, the parameters, and whether the layer was converted");
  if (PyDict_CheckExact(given[1]) == 0 || at::impl::torch_function_mode_enabled() || torch::jit::tracer::isTracing())
    Py_RETURN_NONE;
  PyObject* const weight = PyDict_GetItem(given[1], kWeight);
  PyObject* const bias = PyDict_GetItem(given[1], kBias);
  const auto is_plain = [](PyObject* value) { return value != nullptr && THPVariable_CheckExact(value); };
  if (!is_plain(given[0]) || !is_plain(weight) || (bias != Py_None && !is_plain(bias))) Py_RETURN_NONE;

  // Copies, since another thread may replace the parameters once the lock is released.
  const Tensor own_weight = THPVariable_Unpack(weight);
  const OptionalTensor own_bias = bias == Py_None ? OptionalTensor() : THPVariable_Unpack(bias);
  const bool is_forced = given[2] != Py_True;
  return THPVariable_Wrap([&] {
    const py::gil_scoped_release unlocked;
    return layer_forward(THPVariable_Unpack(given[0]), own_weight, own_bias, is_forced);
  }());
  END_HANDLE_TH_ERRORS
}

py::list products() {
  py::list all;
  for (const auto& [op, own] : products_of_ops()) {
    for (const auto& [a, b, bias, only_if] : own) all.append(py::make_tuple(op, a, b, bias, only_if));
  }
  return all;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_enums(module);
  bind_plan(module);
  bind_table(module);
  bind_formulas(module);
  module.def("_set_modes", torch::wrap_pybind_function(set_modes));
  module.def("_mode_codes", mode_codes);
  using py::literals::operator""_a;
  module.def("_explain", torch::wrap_pybind_function(explain_dense), "x"_a, "weight"_a, "bias"_a, "residual"_a,
             "activation"_a, "out_dtype"_a, "op_class"_a, "has_subclass"_a);
  module.def("_explain_packed", torch::wrap_pybind_function(explain_layer));
  const py::none none;
  module.def("_explain_for", torch::wrap_pybind_function(explain_for), "x"_a, "weight"_a, "activation"_a = none,
             py::kw_only(), "device"_a, "build"_a, "op_class"_a = none, "arch"_a = none, "batch_invariant"_a = false);
  module.def("_force_kernel", torch::wrap_pybind_function(force), "index"_a, "cluster_splits"_a = 1,
             "workspace_splits"_a = 1, "rows"_a = 0, "cluster_m"_a = 1, "cluster_n"_a = 1);
  module.def("_products", products);
  module.def("_with_source", [](const std::optional<Explanation>& plan, std::string reason,
                                std::optional<std::string> source) {
    return Explanation{
        .kernel = plan ? plan->kernel : std::nullopt, .reason = std::move(reason), .source = std::move(source)};
  });
  module.def("_set_profile", load_profile);
  module.def("_describe_gpu", torch::wrap_pybind_function(describe_gpu));
  module.def("_routes_on", torch::wrap_pybind_function(routes_on));
  static std::array<PyMethodDef, 2> plain_functions{
      {{"_call_layer", std::bit_cast<PyCFunction>(&call_layer), METH_FASTCALL, nullptr}}};  // NOLINT(*-pointer-cast)
  if (PyModule_AddFunctions(module.ptr(), plain_functions.data()) != 0) throw py::error_already_set();
  module.def("_assume_architecture", torch::wrap_pybind_function(assume_architecture));
  module.attr("_ACTIVATIONS") =
      py::tuple(py::cast(std::vector(std::next(kActivationNames.begin()), kActivationNames.end())));
}

}  // namespace warpgemm::ops
