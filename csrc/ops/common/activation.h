// The activations and their derivatives in plain ATen calls, for the ops' reference definitions.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>

#include "ops/common/reference.h"

namespace warpgemm::ops::reference {

inline constexpr double kQuickGeluScale = 1.702;

inline Tensor activate_whole(const Tensor& x, Activation activation) {
  switch (activation) {
    case Activation::None: return x;
    case Activation::Relu: return x.relu();
    case Activation::Relu2: return x.relu().square();
    case Activation::Gelu: return at::gelu(x);
    case Activation::GeluTanh: return at::gelu(x, "tanh");
    case Activation::QuickGelu: return x * (x * kQuickGeluScale).sigmoid();
    case Activation::Silu: return at::silu(x);
    case Activation::Sigmoid: return x.sigmoid();
    case Activation::Tanh: return x.tanh();
  }
  TORCH_INTERNAL_ASSERT(false);
}

// The gradient of x * sigmoid(scale * x).
inline Tensor sigmoid_weighted_backward(const Tensor& x, double scale, const Tensor& gradient) {
  const Tensor sigmoid = (x * scale).sigmoid();
  return gradient * sigmoid * (1 + x * scale * (1 - sigmoid));
}

inline Tensor activate_backward(const Tensor& x, Activation activation, const Tensor& gradient) {
  switch (activation) {
    case Activation::None: return gradient;
    case Activation::Relu: return at::threshold_backward(gradient, x, 0);
    case Activation::Relu2: return at::threshold_backward(gradient * x * 2, x, 0);
    case Activation::Gelu: return at::gelu_backward(gradient, x);
    case Activation::GeluTanh: return at::gelu_backward(gradient, x, "tanh");
    case Activation::QuickGelu: return sigmoid_weighted_backward(x, kQuickGeluScale, gradient);
    case Activation::Silu: return sigmoid_weighted_backward(x, 1, gradient);
    case Activation::Sigmoid: return gradient * x.sigmoid() * (-x).sigmoid();
    case Activation::Tanh: return gradient * (1 - x.tanh().square());
  }
  TORCH_INTERNAL_ASSERT(false);
}

// A GPU's element-wise kernels treat every element alike.
inline bool elements_go_by_rows(const Tensor& input, bool batch_invariant) {
  return !input.is_cuda() && input.dim() > 0 && goes_by_rows(input, batch_invariant);
}

inline Tensor activate_backward(const Tensor& x, Activation activation, const Tensor& gradient, bool batch_invariant) {
  if (!elements_go_by_rows(x, batch_invariant)) return activate_backward(x, activation, gradient);
  const auto of_row = [&](std::int64_t /*number*/, const Tensor& row, const Tensor& own_gradient) {
    return activate_backward(row, activation, own_gradient);
  };
  return row_by_row(x.sizes(), of_row, x, gradient);
}

inline Tensor activate(const Tensor& x, Activation activation, bool batch_invariant = false) {
  if (activation != Activation::None && elements_go_by_rows(x, batch_invariant)) {
    return row_by_row(
        x.sizes(), [&](std::int64_t /*number*/, const Tensor& row) { return activate_whole(row, activation); }, x);
  }
  return activate_whole(x, activation);
}

}  // namespace warpgemm::ops::reference
