// `sparse_linear`, `scaled_linear`, `quantize_rows` and a quantized layer's op: each reduces its arguments to a call.
#include <torch/library.h>

#include "public_ops.h"
#include "warpgemm/core/packing.h"

namespace warpgemm::ops {
namespace {

Names names_for(std::string_view op) { return {.op = op, .a = "x", .b = "weight", .c = "bias"}; }

void check_features(const Tensor& x, const c10::SymInt& expected, std::string_view op) {
  TORCH_CHECK_TYPE(is_dense(x), "warpgemm.", op, ": x must be a dense tensor");
  check_not_scalar(x, "x", op);
  TORCH_CHECK_VALUE(x.sym_size(-1).sym_eq(expected).expect_true(__FILE__, __LINE__), "warpgemm.", op, ": x ",
                    x.sym_sizes(), " has ", x.sym_size(-1), " features, but weight expects ", expected);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor packed_linear(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                     const OptionalTensor& residual, c10::SymInt in_features, std::int64_t scheme, std::int64_t group,
                     std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                     std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = scheme == code_of(Scheme::Sparse) ? "sparse_linear" : "linear";
  return std::get<0>(
      dispatch<kPacked>(packed_call(x, PackedWeight::decode(values, metadata, scheme, group), in_features, bias,
                                    {.residual = residual,
                                     .activation = parse_activation(activation, op),
                                     .out_dtype = out_dtype,
                                     .request = request_for(std::nullopt, arch, batch_invariant, op)})));
}
// NOLINTEND(performance-unnecessary-value-param)

Tensor sparse_linear(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                     const OptionalTensor& residual, c10::SymInt in_features,
                     std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                     std::optional<std::int64_t> arch, bool batch_invariant) {
  return packed_linear(x, values, metadata, bias, residual, std::move(in_features), code_of(Scheme::Sparse),
                       packed::kSparseGroup, activation, out_dtype, arch, batch_invariant);
}

// One for each row of `operand`, [..., 1], from that or from a single one. A vector could be meant either way.
Tensor row_scales(const Tensor& scale, std::string_view name, const Tensor& operand, std::string_view operand_name) {
  const c10::SymDimVector sizes = QuantizeCall{.x = operand}.scale_sizes();
  TORCH_CHECK_TYPE(scale.scalar_type() == at::kFloat, "warpgemm.scaled_linear: ", name, " is ",
                   dtype_name(scale.scalar_type()), ", but must be torch.float32");
  check_device(scale, name, operand, {.op = "scaled_linear", .a = operand_name});
  if (TORCH_GUARD_OR_FALSE(scale.sym_numel().sym_eq(1))) return scale.reshape({}).expand_symint(sizes);
  if (scale.dim() == 2 && operand.dim() > 2 && sizes_agree(scale.sym_sizes(), {c10::multiply_integers(sizes), 1}))
    return scale.reshape_symint(sizes);
  TORCH_CHECK_VALUE(sizes_agree(scale.sym_sizes(), sizes), "warpgemm.scaled_linear: ", name, " has shape ",
                    scale.sym_sizes(), ", but must have one element, or one for each row of ", operand_name, ": ",
                    c10::SymIntArrayRef(sizes));
  return scale;
}

Tensor scaled_linear(const Tensor& x, const Tensor& weight, const Tensor& x_scale, const Tensor& weight_scale,
                     const OptionalTensor& bias, const OptionalTensor& residual, at::ScalarType out_dtype,
                     std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
                     bool batch_invariant) {
  const Names names = names_for("scaled_linear");
  TORCH_CHECK_VALUE(is_dense(weight) && weight.dim() == 2,
                    "warpgemm.scaled_linear: weight must be a dense [out_features, in_features]");
  check_features(x, weight.sym_size(1), names.op);
  check_device(weight, names.b, x, names);

  // No operand says which dtype the addends have, so any float's will do.
  const auto addend = [&](const OptionalTensor& given, bool keeps_fp32) {
    if (!given || !given->defined()) return Tensor();
    const bool stays = !is_real_float(given->scalar_type()) || !is_real_float(out_dtype) ||
                       (keeps_fp32 && given->scalar_type() == at::kFloat);
    return stays ? *given : given->to(out_dtype);
  };
  PackedCall packed{.a_scale = row_scales(x_scale, "x_scale", x, names.a)};
  packed.weight = {.scheme = weight.scalar_type() == at::kChar ? Scheme::Int8 : Scheme::Float8,
                   .values = weight,
                   .metadata = row_scales(weight_scale, "weight_scale", weight, names.b).squeeze(1)};
  packed.call = {.a = x,
                 .b = weight,
                 .residual = addend(residual, true),
                 .activation = parse_activation(activation, names.op),
                 .out_dtype = out_dtype,
                 .request = request_for(std::nullopt, arch, batch_invariant, names.op)};
  add_bias(packed.call, addend(bias, false), 2);
  check(packed, names);
  return std::get<0>(dispatch<kPacked>(packed));
}

TensorPair quantize_rows(const Tensor& x, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(is_dense(x), "warpgemm.quantize_rows: x must be a dense tensor");
  return dispatch<kQuantizeRows>(QuantizeCall{.x = x.detach(), .dtype = dtype});
}

void register_packed_ops(torch::Library& library) {
  library.impl("sparse_linear", TORCH_FN(sparse_linear));
  library.impl("scaled_linear", TORCH_FN(scaled_linear));
  library.impl("quantize_rows", TORCH_FN(quantize_rows));
  library.impl("_packed_linear", TORCH_FN(packed_linear));
}

}  // namespace

// A module keeps its fp8 values and its scales as integers of the same bits, which no cast of the module touches.
PackedCall packed_call(const Tensor& x, PackedWeight weight, const c10::SymInt& in_features, const OptionalTensor& bias,
                       const Epilogue& epilogue) {
  const bool is_sparse = weight.scheme == Scheme::Sparse;
  const Names names = names_for(is_sparse ? "sparse_linear" : "linear");
  check_features(x, in_features, names.op);
  TORCH_CHECK_VALUE(weight.values.dim() == 2, "warpgemm.", names.op, ": the weight's values must be a matrix");
  if (is_sparse) weight.values = autocast(weight.values);
  if (weight.scheme == Scheme::Float8 && weight.values.scalar_type() == at::kByte)
    weight.values = weight.values.view(at::kFloat8_e4m3fn);
  if (weight.metadata.dim() == 1 && weight.metadata.scalar_type() == at::kInt)
    weight.metadata = weight.metadata.view(at::kFloat);
  PackedCall packed{.call = unchecked_linear_call(x, {.weight = weight.values, .bias = bias, .names = names}, epilogue),
                    .weight = std::move(weight)};
  check(packed, names);
  return packed;
}

TORCH_LIBRARY_IMPL(warpgemm, CompositeImplicitAutograd, library) { register_packed_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCPU, library) { register_packed_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCUDA, library) { register_packed_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, FuncTorchDynamicLayerFrontMode, library) { register_packed_ops(library); }

}  // namespace warpgemm::ops
