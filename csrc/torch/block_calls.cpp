// Decodes and checks the arguments of a feed-forward block's private ops.
#include "block_calls.h"

namespace warpgemm::ops {
namespace {

// A layer on real floats, with a matrix for its weight.
Call checked(Call layer, const Names& names) {
  check_is_real_float(layer.a, names.a, names.op);
  TORCH_CHECK_VALUE(layer.b.dim() == 2, "warpgemm.", names.op, ": ", names.b, " has shape ", layer.b.sym_sizes(),
                    ", but must be a matrix");
  layer.out_dtype = layer.a.scalar_type();
  check(layer, names);
  return layer;
}

void check_like(const Tensor& tensor, std::string_view name, const Tensor& other, std::string_view op) {
  check_alike(tensor, name, other.sym_sizes(), other.scalar_type(), other.device(), op);
}

}  // namespace

GatedCall GatedCall::decode(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                            const OptionalTensor& gate_bias, const OptionalTensor& up_bias, std::int64_t activation,
                            bool saves, std::int64_t arch, bool batch_invariant) {
  const plan::Request request = decode_request(-1, arch, batch_invariant);
  GatedCall call{.gate = checked({.a = x,
                                  .b = gate_weight,
                                  .bias = gate_bias.value_or(Tensor()),
                                  .activation = decode_activation(activation),
                                  .request = request},
                                 {.op = "_gated", .a = "x", .b = "gate_weight", .bias = "gate_bias"}),
                 .up = checked({.a = x, .b = up_weight, .bias = up_bias.value_or(Tensor()), .request = request},
                               {.op = "_gated", .a = "x", .b = "up_weight", .bias = "up_bias"}),
                 .saves = saves};
  check_like(up_weight, "up_weight", gate_weight, "_gated");
  return call;
}

PairCall PairCall::decode(const Tensor& a, const Tensor& b, const Tensor& a2, const Tensor& b2,
                          const OptionalTensor& residual, std::int64_t arch, bool batch_invariant) {
  const std::string_view op = "_gemm_pair";
  const plan::Request request = decode_request(-1, arch, batch_invariant);
  const Call first = checked({.a = a, .b = b, .residual = residual.value_or(Tensor()), .request = request}, {.op = op});
  check_like(a2, "a2", a, op);
  check_like(b2, "b2", b, op);
  return {.first = first, .second = {.a = a2, .b = b2, .out_dtype = first.out_dtype, .request = request}};
}

HiddenBackwardCall HiddenBackwardCall::decode(const Tensor& incoming, const OptionalTensor& b,
                                              const Tensor& preactivation, const OptionalTensor& up_preactivation,
                                              std::int64_t activation, bool wants_hidden, std::int64_t arch,
                                              bool batch_invariant) {
  const std::string_view op = "_hidden_backward";
  HiddenBackwardCall call{.incoming = incoming,
                          .b = b.value_or(Tensor()),
                          .preactivation = preactivation,
                          .up_preactivation = up_preactivation.value_or(Tensor()),
                          .activation = decode_activation(activation),
                          .wants_hidden = wants_hidden,
                          .request = decode_request(-1, arch, batch_invariant)};
  check_is_real_float(incoming, "incoming", op);
  check_not_scalar(incoming, "incoming", op);
  const c10::SymDimVector sizes = call.b.defined() ? checked(call.product(), {.op = op, .a = "incoming"}).output_sizes()
                                                   : c10::SymDimVector(incoming.sym_sizes());
  check_alike(preactivation, "preactivation", sizes, incoming.scalar_type(), incoming.device(), op);
  if (call.up_preactivation.defined()) check_like(call.up_preactivation, "up_preactivation", preactivation, op);
  return call;
}

}  // namespace warpgemm::ops
