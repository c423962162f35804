// Binds the kernels of users' formulas.
#include "python/formula.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/formula/formula.h"

namespace warpgemm::ops {
namespace {

using SlotCodes = std::vector<std::pair<int, bool>>;  // each a Span, and whether it is fp32

CompiledFormula::Slots slots_from(const SlotCodes& codes) {
  CompiledFormula::Slots slots;
  for (const auto& [span, is_wide] : codes) slots.push_back({static_cast<epilogue::Span>(span), is_wide});
  return slots;
}

}  // namespace

void bind_formulas(pybind11::module_& module) {
  using Tensors = CompiledFormula::Tensors;
  const auto of_product = [](auto member) {
    return torch::wrap_pybind_function(
        [member](CompiledFormula& self, const at::Tensor& x, const Tensors& weights, const Tensors& tensors, bool saves,
                 std::int64_t arch,
                 bool batch_invariant) { return (self.*member)(x, weights, tensors, saves, arch, batch_invariant); });
  };
  pybind11::class_<CompiledFormula>(module, "_CompiledFormula")
      .def(pybind11::init([](const SlotCodes& inputs, const SlotCodes& outputs, bool is_long,
                             CompiledFormula::Compiler compiler) {
        return std::make_unique<CompiledFormula>(slots_from(inputs), slots_from(outputs), is_long, std::move(compiler));
      }))
      .def("multiply", of_product(&CompiledFormula::multiply))
      .def("explain", of_product(&CompiledFormula::explain))
      .def("apply", torch::wrap_pybind_function([](CompiledFormula& self, Tensors inputs, at::ScalarType dtype) {
             return self.apply(std::move(inputs), dtype);
           }));
  module.attr("_TENSOR_MAP_ALIGNMENT") = alignof(CUtensorMap);
}

}  // namespace warpgemm::ops
