// The op `_quantizing_norm`: a norm that also gives its result in 8 bits, for the quantized layers that read it.
#pragma once

#include "ops/norm/norm.h"
#include "ops/packed/quantize_rows.h"

namespace warpgemm::ops {

// It returns what `_norm` does, and then what `_quantize_rows` would make of the first of those.
struct QuantizingNorm {
  static constexpr const char* kSchema =
      "_quantizing_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, float weight_offset, "
      "bool centered, int dtype, bool in_blocks) -> (Tensor, Tensor, Tensor, Tensor)";
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

  Norm norm;
  InputFormat format;

  [[nodiscard]] auto tensors() const { return norm.tensors(); }

  static QuantizingNorm decode(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
                               const OptionalTensor& bias, double eps, double weight_offset, bool is_centered,
                               std::int64_t dtype, bool in_blocks) {
    return {Norm::decode(x, residual, weight, bias, eps, weight_offset, is_centered, code_of(x.scalar_type())),
            InputFormat::decode(dtype, in_blocks)};
  }

  [[nodiscard]] auto encode() const {
    const NormFormula& formula = norm.formula;
    return std::tuple(norm.x, if_defined(norm.residual), if_defined(formula.weight), if_defined(norm.bias), formula.eps,
                      formula.weight_offset, formula.is_centered, code_of(format.dtype), format.in_blocks);
  }

  [[nodiscard]] Results meta() const { return std::tuple_cat(norm.meta(), format.empty_like(norm.x)); }

  [[nodiscard]] Results reference() const {
    const TensorPair results = dispatch<Norm>(norm);
    return std::tuple_cat(results,
                          dispatch<QuantizeRows>(QuantizeRows{.x = std::get<0>(results).detach(), .format = format}));
  }

  [[nodiscard]] Results cuda() const {
    const Gpu gpu(norm.x);
    const bool is_wide_enough = !format.in_blocks || norm.x.size(-1) >= pass::Norm::kFewestColumnsInBlocks;
    if (!is_16_bit(norm.out_dtype) || !has_norm_kernel(gpu, norm.x, norm.out_dtype) || !is_wide_enough)
      return reference();
    pass::EightBits described;
    const TensorPair quantized = format.allocate(gpu, norm.x, described);
    return std::tuple_cat(norm.launch(gpu, described), quantized);
  }
};

}  // namespace warpgemm::ops
