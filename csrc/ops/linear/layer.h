// Reduces the arguments of a linear layer, as F.linear accepts them, to a Call.
#pragma once

#include <ATen/ops/result_type.h>

#include "ops/linear/gradients.h"

namespace warpgemm::ops {

// The arguments of `linear`, besides its input.
struct Layer {
  Tensor weight;
  OptionalTensor bias;
  Names names = {.op = "linear", .a = "x", .b = "weight", .c = "bias"};
};

// What follows the layer, and what the caller asks of the planner.
struct LayerOptions {
  OptionalTensor residual;
  Activation activation = Activation::None;
  std::optional<at::ScalarType> out_dtype;
  plan::Request request;
};

// A bias of one element stands for a row of them.
inline Tensor as_row(const Tensor& bias, const c10::SymInt& columns) {
  const bool single = bias.defined() && bias.dim() <= 1 && TORCH_GUARD_OR_FALSE(bias.sym_numel().sym_eq(1));
  return single ? bias.expand_symint({columns}) : bias;
}

// Gives an addend that broadcasts to the result the dimension that a vector operand has removed from that result.
inline Tensor with_dimension(const Tensor& addend, std::int64_t dimension) {
  return addend.defined() && addend.dim() >= -dimension - 1 ? addend.unsqueeze(dimension) : addend;
}

// The weight's gradient needs `a` as a matrix. If that takes a copy, make it now, as F.linear does: backward then keeps
// the copy, and the caller may go on to change its own tensor in place.
inline Tensor as_saved(const Tensor& a, const Tensor& weight) {
  const bool is_saved = a.dim() > 2 && weight.dim() <= 2 && weight.requires_grad() && at::GradMode::is_enabled();
  if (!is_saved || TORCH_GUARD_OR_FALSE(a.sym_is_contiguous())) return a;
  return a.flatten(0, -2).view_symint(a.sym_sizes());
}

// Complex gradients need conjugates, which ATen's own formulas have.
inline Tensor run_call(const Call& call) { return call.a.is_complex() ? Gemm{call}.reference() : dispatch<Gemm>(call); }

// F.linear takes any bias that broadcasts to its result. One that is not a row is added as `c`.
inline void add_bias(Call& call, const Tensor& bias, std::int64_t weight_dimensions) {
  const bool is_row = !bias.defined() || bias.dim() < weight_dimensions;
  (is_row ? call.bias : call.c) = is_row ? as_row(bias, call.b.sym_size(0)) : bias;
}

// The weight is taken as it is, without autocast.
inline Call unchecked_linear_call(const Tensor& x, const Layer& layer, const LayerOptions& options) {
  const auto& [weight, bias, names] = layer;
  check_not_scalar(x, names.a, names.op);
  TORCH_CHECK_VALUE(weight.dim() == 1 || weight.dim() == 2, "warpgemm.", names.op, ": ", names.b, " has shape ",
                    weight.sym_sizes(), ", but must be [out_features, in_features] or [in_features]");

  // The residual is not autocast: it promotes the result, as the sum does in eager PyTorch.
  Call call{.a = as_saved(autocast(x), weight),
            .b = weight.dim() == 1 ? weight.unsqueeze(0) : weight,
            .residual = options.residual.value_or(Tensor()),
            .activation = options.activation,
            .request = options.request};
  at::ScalarType result = result_dtype(call.a.scalar_type());
  const at::ScalarType other = call.residual.defined() ? call.residual.scalar_type() : result;
  if (other != result && is_real_float(other) && is_real_float(result)) {
    result = at::result_type(call.a, call.residual);
    call.residual = call.residual.to(result);
  }
  call.out_dtype = options.out_dtype.value_or(result);

  add_bias(call, autocast(bias), weight.dim());
  if (weight.dim() == 1) {
    call.c = with_dimension(call.c, -1);
    call.residual = with_dimension(call.residual, -1);
  }
  return call;
}

// For dense tensors, under the current autocast state.
inline Call linear_call(const Tensor& x, const Layer& layer, const LayerOptions& options) {
  Call call =
      unchecked_linear_call(x, {.weight = autocast(layer.weight), .bias = layer.bias, .names = layer.names}, options);
  check(call, layer.names);
  return call;
}

inline Tensor run_linear(const Tensor& x, const Layer& layer, const LayerOptions& options) {
  if (!is_dense(x) || !is_dense(layer.weight)) {
    check_aten_may_run(options.request, "for sparse or nested tensors");
    Tensor y = reference::activate(at::linear(x, layer.weight, layer.bias), options.activation);
    if (options.residual) y = y.add(*options.residual);
    return options.out_dtype ? y.to(*options.out_dtype) : y;
  }
  const Tensor y = run_call(linear_call(x, layer, options));
  return layer.weight.dim() == 1 ? y.squeeze(-1) : y;
}

}  // namespace warpgemm::ops
