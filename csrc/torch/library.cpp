// The ops' schemas, and the private ops on every device but CUDA.
//
// A public op is a composite: it checks its arguments and reduces them to calls of the private ops. Exported programs
// hold these schemas, the private ones too, so an argument is only ever added, last and with a default.
#include <torch/library.h>

#include <string>

#include "block_calls.h"
#include "modes.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

Tensor meta_gemm(const Call& call) { return call.a.new_empty_symint(call.output_sizes(), call.out_dtype); }

TensorPair meta_gemm_saving(const Call& call) {
  return {meta_gemm(call), call.a.new_empty_symint(call.output_sizes(), result_dtype(call.a.scalar_type()))};
}

TensorPair meta_gemm_summing(const Call& call) {
  check_can_sum_rows(call);
  return {meta_gemm(call), call.a.new_empty_symint({call.a.sym_size(0)})};
}

// A result that is not wanted is empty.
Tensor result(const Tensor& like, bool wanted, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  return wanted ? like.new_empty_symint(sizes, dtype) : like.new_empty({0}, dtype);
}

TensorPair meta_epilogue_backward(const BackwardCall& call) {
  const Tensor& like = call.incoming;
  return {result(like, call.wants_gradient, like.sym_sizes(), call.dtype),
          result(like, call.wants_bias_gradient, {like.sym_size(-1)}, call.dtype)};
}

TensorTriple meta_gated(const GatedCall& call) {
  const auto saved = [&] { return result(call.gate.a, call.saves, call.gate.output_sizes(), call.gate.out_dtype); };
  return {meta_gemm(call.gate), saved(), saved()};
}

Tensor meta_gemm_pair(const PairCall& call) { return meta_gemm(call.first); }

TensorTriple meta_hidden_backward(const HiddenBackwardCall& call) {
  const Tensor& like = call.preactivation;
  const auto one = [&](bool wanted) { return result(like, wanted, like.sym_sizes(), like.scalar_type()); };
  return {one(true), one(call.up_preactivation.defined()), one(call.wants_hidden)};
}

TensorPair meta_packed(const PackedCall& packed) {
  return {meta_gemm(packed.call), result(packed.call.a, packed.saves, packed.call.output_sizes(), packed.results())};
}

Tensor meta_unpack(const UnpackCall& call) {
  return call.weight.values.new_empty_symint({call.weight.values.sym_size(0), call.columns}, call.dtype);
}

Tensor meta_keep(const KeepCall& call) { return call.dense.new_empty_symint(call.value_sizes()); }

TensorPair meta_quantize_rows(const QuantizeCall& call) {
  return {call.x.new_empty_symint(call.x.sym_sizes(), call.dtype),
          call.x.new_empty_symint(call.scale_sizes(), at::kFloat)};
}

Tensor activate(const Tensor& x, std::string_view activation, bool batch_invariant) {
  if (!x.is_complex()) check_is_real_float(x, "the input of the activation", "linear");
  return reference::activate(x, parse_activation(activation, "linear"),
                             request_under_modes(std::nullopt, batch_invariant).batch_invariant);
}

void register_reference(torch::Library& library) {
  kGemm.implement<reference::gemm>(library);
  kGemmSaving.implement<reference::gemm_saving>(library);
  kGemmSumming.implement<reference::gemm_summing>(library);
  kEpilogueBackward.implement<reference::epilogue_backward>(library);
  kGated.implement<reference::gated>(library);
  kGemmPair.implement<reference::gemm_pair>(library);
  kHiddenBackward.implement<reference::hidden_backward>(library);
  kPacked.implement<reference::packed_product>(library);
  kUnpack.implement<reference::unpack>(library);
  kKeep.implement<reference::keep>(library);
  kQuantizeRows.implement<reference::quantize_rows>(library);
}

}  // namespace

TORCH_LIBRARY(warpgemm, library) {
  // A public op ends with the two modes.
  const auto define_public = [&](const std::string& start) {
    library.def((start + ", int? arch=None, bool batch_invariant=False) -> Tensor").c_str(),
                {at::Tag::pt2_compliant_tag});
  };
  define_public(
      "linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? residual=None, *, str? activation=None, "
      "ScalarType? out_dtype=None, int? op_class=None");
  define_public(
      "gemm(Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, *, Scalar alpha=1, Scalar beta=1, "
      "str? activation=None, ScalarType? out_dtype=None, int? op_class=None");
  define_public(
      "gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias=None, Tensor? up_bias=None, *, "
      "str? activation='silu'");
  define_public(
      "mlp(Tensor x, Tensor w1, Tensor w2, Tensor? b1=None, Tensor? b2=None, Tensor? residual=None, *, "
      "str? activation='gelu'");
  define_public(
      "gated_mlp(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, Tensor? gate_bias=None, "
      "Tensor? up_bias=None, Tensor? down_bias=None, Tensor? residual=None, *, str? activation='silu'");
  define_public(
      "sparse_linear(Tensor x, Tensor values, Tensor metadata, Tensor? bias=None, Tensor? residual=None, *, "
      "SymInt in_features, str? activation=None, ScalarType? out_dtype=None");
  define_public(
      "scaled_linear(Tensor x, Tensor weight, Tensor x_scale, Tensor weight_scale, Tensor? bias=None, "
      "Tensor? residual=None, *, ScalarType out_dtype, str? activation=None");
  library.def("quantize_rows(Tensor x, ScalarType dtype) -> (Tensor, Tensor)", {at::Tag::pt2_compliant_tag});
  // A sparse or quantized layer's, which decomposes as these do.
  define_public(
      "_packed_linear(Tensor x, Tensor values, Tensor metadata, Tensor? bias, Tensor? residual, SymInt in_features, "
      "int scheme, int group, str? activation=None, ScalarType? out_dtype=None");

  // The kernels take any strides, so a compiler need not copy an operand into the layout that it had when traced.
  const auto define_private = [&](const std::string& start, const char* results) {
    library.def((start + ", bool batch_invariant=False) -> " + results).c_str(),
                {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  };
  const std::string call =
      "(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? residual, Scalar alpha, Scalar beta, int activation, "
      "int out_dtype, int op_class, int arch";
  define_private("_gemm" + call, "Tensor");
  define_private("_gemm_saving" + call, "(Tensor, Tensor)");
  define_private("_gemm_summing" + call, "(Tensor, Tensor)");
  define_private(
      "_epilogue_backward(Tensor incoming, Tensor? preactivation, int activation, int dtype, bool wants_gradient, "
      "bool wants_bias_gradient",
      "(Tensor, Tensor)");
  define_private(
      "_gated(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, int activation, "
      "bool saves, int arch",
      "(Tensor, Tensor, Tensor)");
  define_private("_gemm_pair(Tensor a, Tensor b, Tensor a2, Tensor b2, Tensor? residual, int arch", "Tensor");
  define_private(
      "_hidden_backward(Tensor incoming, Tensor? b, Tensor preactivation, Tensor? up_preactivation, int activation, "
      "bool wants_hidden, int arch",
      "(Tensor, Tensor, Tensor)");
  define_private(
      "_packed(Tensor a, Tensor values, Tensor metadata, int scheme, int group, Tensor? a_scale, Tensor? c, "
      "Tensor? bias, Tensor? residual, int activation, int out_dtype, bool saves, int arch",
      "(Tensor, Tensor)");
  for (const char* schema :
       {"_unpack(Tensor values, Tensor metadata, int scheme, int group, SymInt columns, int dtype) -> Tensor",
        "_keep(Tensor dense, Tensor metadata) -> Tensor", "_quantize_rows(Tensor x, int dtype) -> (Tensor, Tensor)"}) {
    library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  }

  // For an activation whose product is not ours: a tensor subclass's, or a hooked layer's. It decomposes into ATen's
  // own ops.
  library.def("_activate(Tensor x, str activation, bool batch_invariant=False) -> Tensor", TORCH_FN(activate));
}

TORCH_LIBRARY_IMPL(warpgemm, CompositeExplicitAutograd, library) { register_reference(library); }

// torch.func cannot transform a C++ autograd Function, so it is given ATen's ops before it sees ours.
TORCH_LIBRARY_IMPL(warpgemm, FuncTorchDynamicLayerFrontMode, library) {
  register_reference(library);
  library.impl("_activate", TORCH_FN(activate));
}

TORCH_LIBRARY_IMPL(warpgemm, Meta, library) {
  kGemm.implement<meta_gemm>(library);
  kGemmSaving.implement<meta_gemm_saving>(library);
  kGemmSumming.implement<meta_gemm_summing>(library);
  kEpilogueBackward.implement<meta_epilogue_backward>(library);
  kGated.implement<meta_gated>(library);
  kGemmPair.implement<meta_gemm_pair>(library);
  kHiddenBackward.implement<meta_hidden_backward>(library);
  kPacked.implement<meta_packed>(library);
  kUnpack.implement<meta_unpack>(library);
  kKeep.implement<meta_keep>(library);
  kQuantizeRows.implement<meta_quantize_rows>(library);
}

}  // namespace warpgemm::ops
