// The public ops `add_rms_norm` and `add_layer_norm`.
#include "ops/linear/call.h"
#include "ops/norm/quantizing_norm.h"

namespace warpgemm::ops {

namespace {

TensorPair add_norm(Norm call, std::optional<at::ScalarType> out_dtype, std::string_view op) {
  const Tensor& residual = call.residual;
  // The sum broadcasts and promotes as in eager PyTorch, and is then ATen's.
  if (residual.defined()) {
    check_device(residual, "residual", call.x, "x", op);
    check_is_real_float(residual, "residual", op);
    check_is_real_float(call.x, "x", op);
    check_broadcasts(residual, "residual", call.x.sym_sizes(), op);
    if (residual.dtype() != call.x.dtype() || !known_equal(residual.sym_sizes(), call.x.sym_sizes()))
      call.x = call.x + std::exchange(call.residual, Tensor());
  }
  call.out_dtype = out_dtype.value_or(call.x.scalar_type());
  call.check(op);
  if (!residual.defined() && call.x.requires_grad() && can_record_function(call.tensors())) {
    const variable_list outputs = record(call);
    return {outputs[0], outputs[1]};
  }
  const auto [y, sum] = dispatch<Norm>(call);
  return {y, residual.defined() ? sum : call.x};
}

TensorPair add_rms_norm(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight, double eps,
                        double weight_offset, std::optional<at::ScalarType> out_dtype) {
  return add_norm({.x = x,
                   .residual = residual.value_or(Tensor()),
                   .formula = {.weight = weight.value_or(Tensor()), .eps = eps, .weight_offset = weight_offset}},
                  out_dtype, "add_rms_norm");
}

TensorPair add_layer_norm(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
                          const OptionalTensor& bias, double eps, double weight_offset,
                          std::optional<at::ScalarType> out_dtype) {
  return add_norm({.x = x,
                   .residual = residual.value_or(Tensor()),
                   .bias = bias.value_or(Tensor()),
                   .formula = {.weight = weight.value_or(Tensor()),
                               .eps = eps,
                               .weight_offset = weight_offset,
                               .is_centered = true}},
                  out_dtype, "add_layer_norm");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<Norm>(library);
  define_private<NormBackward>(library);
  define_private<QuantizingNorm>(library);
  define_public<add_rms_norm>(library,
                              "add_rms_norm(Tensor x, Tensor? residual, Tensor? weight=None, *, float eps=1e-06, "
                              "float weight_offset=0., ScalarType? out_dtype=None) -> (Tensor, Tensor)");
  define_public<add_layer_norm>(
      library,
      "add_layer_norm(Tensor x, Tensor? residual, Tensor? weight=None, Tensor? bias=None, *, float eps=1e-05, "
      "float weight_offset=0., ScalarType? out_dtype=None) -> (Tensor, Tensor)");
}

}  // namespace warpgemm::ops
