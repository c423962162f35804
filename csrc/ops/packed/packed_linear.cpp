// The public ops `sparse_linear`, `scaled_linear` and `quantize_rows`.
#include "ops/packed/layer.h"

namespace warpgemm::ops {

namespace {

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor sparse_linear(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                     const OptionalTensor& residual, c10::SymInt in_features,
                     std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                     std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = "sparse_linear";
  return run_packed(packed_call(x, {.values = values, .metadata = metadata, .group = packed::kSparseGroup}, in_features,
                                bias,
                                {.residual = residual,
                                 .activation = parse_activation(activation, op),
                                 .out_dtype = out_dtype,
                                 .request = request_under_modes(arch, batch_invariant)}));
}
// NOLINTEND(performance-unnecessary-value-param)

// One for each row of `operand`, [..., 1], from that or from a single one. A vector could be meant either way.
Tensor row_scales(const Tensor& scale, std::string_view name, const Tensor& operand, std::string_view operand_name) {
  const c10::SymDimVector sizes = InputFormat().scale_sizes(operand);
  TORCH_CHECK_TYPE(scale.scalar_type() == at::kFloat, "warpgemm.scaled_linear: ", name, " is ",
                   dtype_name(scale.scalar_type()), ", but must be torch.float32");
  check_device(scale, name, operand, operand_name, "scaled_linear");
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
  check_device(weight, names.b, x, names.a, names.op);

  // No operand says which dtype the addends have, so any float's will do.
  const auto addend = [&](const OptionalTensor& given, bool keeps_fp32) {
    if (!given || !given->defined()) return Tensor();
    const bool stays = !is_real_float(given->scalar_type()) || !is_real_float(out_dtype) ||
                       (keeps_fp32 && given->scalar_type() == at::kFloat);
    return stays ? *given : given->to(out_dtype);
  };
  PackedGemm packed{.a_scale = row_scales(x_scale, "x_scale", x, names.a)};
  packed.weight = {.scheme = weight.scalar_type() == at::kChar ? Scheme::Int8 : Scheme::Float8,
                   .values = weight,
                   .metadata = row_scales(weight_scale, "weight_scale", weight, names.b).squeeze(1)};
  packed.call = {.a = x,
                 .b = weight,
                 .residual = addend(residual, true),
                 .activation = parse_activation(activation, names.op),
                 .out_dtype = out_dtype,
                 .request = request_under_modes(arch, batch_invariant)};
  add_bias(packed.call, addend(bias, false), 2);
  packed.check(names);
  return std::get<0>(dispatch<PackedGemm>(packed));
}

TensorPair quantize_rows(const Tensor& x, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(is_dense(x), "warpgemm.quantize_rows: x must be a dense tensor");
  return dispatch<QuantizeRows>(QuantizeRows{.x = x.detach(), .format = {.dtype = dtype}});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<PackedGemm>(library);
  define_private<Unpack>(library);
  define_private<Compress>(library);
  define_private<QuantizeRows>(library);
  define_public<sparse_linear>(library,
                               "sparse_linear(Tensor x, Tensor values, Tensor metadata, Tensor? bias=None, "
                               "Tensor? residual=None, *, SymInt in_features, str? activation=None, "
                               "ScalarType? out_dtype=None, int? arch=None, bool batch_invariant=False) -> Tensor");
  define_public<scaled_linear>(library,
                               "scaled_linear(Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, "
                               "Tensor? bias=None, Tensor? residual=None, *, ScalarType out_dtype, "
                               "str? activation=None, int? arch=None, bool batch_invariant=False) -> Tensor");
  define_public<quantize_rows>(library, "quantize_rows(Tensor x, ScalarType dtype) -> (Tensor, Tensor)");
}

}  // namespace warpgemm::ops
