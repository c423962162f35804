// Reduces the arguments of a layer with a packed weight to a PackedGemm.
#pragma once

#include "ops/linear/layer.h"
#include "ops/packed/gradients.h"

namespace warpgemm::ops {

inline Names names_for(std::string_view op) { return {.op = op, .a = "x", .b = "weight", .c = "bias"}; }

inline PackedGemm packed_call(const Tensor& x, PackedWeight weight, const c10::SymInt& in_features,
                              const OptionalTensor& bias, const LayerOptions& options) {
  const bool is_sparse = weight.scheme == Scheme::Sparse;
  const Names names = names_for(is_sparse ? "sparse_linear" : "linear");
  check_features(x, in_features, names.op);
  TORCH_CHECK_VALUE(weight.values.dim() == 2, "warpgemm.", names.op, ": the weight's values must be a matrix");
  if (is_sparse) weight.values = autocast(weight.values);
  PackedGemm packed{.call = unchecked_linear_call(x, {.weight = weight.values, .bias = bias, .names = names}, options),
                    .weight = std::move(weight)};
  packed.check(names);
  return packed;
}

// Whether the layer can be given its input already quantized: no gradient passes through that, and it has no dtype
// but the result's.
inline bool takes_quantized_input(const PackedGemm& layer) {
  const std::array input{&layer.call.a};
  return quantizes_input(layer.weight.scheme) && layer.call.out_dtype == layer.call.a.scalar_type() &&
         layer.call.out_dtype != at::kDouble && !any_needs_gradient(layer.call.tensors()) && !any_has_tangent(input) &&
         !is_under_torch_func();
}

inline Tensor run_packed(PackedGemm layer, const TensorPair& quantized_input = {}) {
  if (std::get<0>(quantized_input).defined() && takes_quantized_input(layer))
    std::tie(layer.call.a, layer.a_scale) = quantized_input;
  return std::get<0>(dispatch<PackedGemm>(layer));
}

}  // namespace warpgemm::ops
