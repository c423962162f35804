// Reduces the arguments of a layer with a packed weight to a PackedGemm.
#pragma once

#include "ops/linear/layer.h"
#include "ops/packed/gradients.h"

namespace warpgemm::ops {

inline Names names_for(std::string_view op) { return {.op = op, .a = "x", .b = "weight", .c = "bias"}; }

inline void check_features(const Tensor& x, const c10::SymInt& expected, std::string_view op) {
  TORCH_CHECK_TYPE(is_dense(x), "warpgemm.", op, ": x must be a dense tensor");
  check_not_scalar(x, "x", op);
  TORCH_CHECK_VALUE(x.sym_size(-1).sym_eq(expected).expect_true(__FILE__, __LINE__), "warpgemm.", op, ": x ",
                    x.sym_sizes(), " has ", x.sym_size(-1), " features, but weight expects ", expected);
}

// A module keeps its fp8 values and its scales as integers of the same bits, which no cast of the module touches.
inline PackedGemm packed_call(const Tensor& x, PackedWeight weight, const c10::SymInt& in_features,
                              const OptionalTensor& bias, const LayerOptions& options) {
  const bool is_sparse = weight.scheme == Scheme::Sparse;
  const Names names = names_for(is_sparse ? "sparse_linear" : "linear");
  check_features(x, in_features, names.op);
  TORCH_CHECK_VALUE(weight.values.dim() == 2, "warpgemm.", names.op, ": the weight's values must be a matrix");
  if (is_sparse) weight.values = autocast(weight.values);
  if (weight.scheme == Scheme::Float8 && weight.values.scalar_type() == at::kByte)
    weight.values = weight.values.view(at::kFloat8_e4m3fn);
  if (weight.metadata.dim() == 1 && weight.metadata.scalar_type() == at::kInt)
    weight.metadata = weight.metadata.view(at::kFloat);
  PackedGemm packed{.call = unchecked_linear_call(x, {.weight = weight.values, .bias = bias, .names = names}, options),
                    .weight = std::move(weight)};
  packed.check(names);
  return packed;
}

}  // namespace warpgemm::ops
