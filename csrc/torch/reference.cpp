// The ops in plain ATen calls.
#include "reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace warpgemm::ops::reference {
namespace {

constexpr double kQuickGeluScale = 1.702;

// The gradient of x * sigmoid(scale * x).
Tensor sigmoid_weighted_backward(const Tensor& x, double scale, const Tensor& gradient) {
  const Tensor sigmoid = (x * scale).sigmoid();
  return gradient * sigmoid * (1 + x * scale * (1 - sigmoid));
}

Tensor activate_backward(const Tensor& x, Activation activation, const Tensor& gradient) {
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

// As the kernels do, a fused call on 16-bit operands computes in fp32 and rounds once. On an accelerator that would
// leave the tensor cores, so there each step rounds, as in eager PyTorch, unless fp32 is what was asked for.
at::ScalarType compute_dtype(const Call& call) {
  if (call.a.scalar_type() == at::kChar) return at::kDouble;  // exact, and every device multiplies it
  const bool fused = call.c.defined() || call.residual.defined() || call.activation != Activation::None ||
                     !is_constant(call.alpha, 1) || (call.bias.defined() && call.b.dim() > 2);
  const bool widens = is_16_bit(call.a.scalar_type()) && (call.out_dtype == at::kFloat || (fused && call.a.is_cpu()));
  return widens ? at::kFloat : call.a.scalar_type();
}

// alpha * a @ b.mT as a batch of matrices. BLAS scales before it rounds, so an fp16 sum does not overflow first.
Tensor scaled_product(const Tensor& a, const Tensor& b, const c10::Scalar& alpha) {
  const Tensor left = b.dim() == 2 ? a.unsqueeze(0).flatten(0, -2).unsqueeze(0) : a.flatten(0, -3);
  const Tensor right = b.unsqueeze(0).flatten(0, -3).mT();
  return a.new_zeros({}).baddbmm(left, right, /*beta=*/0, alpha);
}

// The output, and the activation's argument before it is rounded.
TensorPair evaluate(const Call& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);  // the public op has done it
  const at::ScalarType dtype = compute_dtype(call);
  const Tensor a = call.a.to(dtype);
  const Tensor b = call.b.to(dtype);
  const Tensor bias = call.bias.defined() ? call.bias.to(dtype) : Tensor();

  const bool is_linear = b.dim() == 2 && is_constant(call.alpha, 1);
  Tensor sum = is_linear ? at::linear(a, b, bias)
                         : at::_unsafe_view_symint(scaled_product(a, b, call.alpha), call.output_sizes());
  if (!is_linear && bias.defined()) sum = sum + bias;
  if (call.c.defined() && !is_constant(call.beta, 0)) sum = sum.add(call.c, call.beta);
  Tensor output = activate(sum, call.activation);
  if (call.residual.defined()) output = output + call.residual;
  if (call.out_dtype == at::kInt) output = output.to(at::kLong);  // so that it wraps, as the kernels' sums do
  return {output.to(call.out_dtype).contiguous(), sum};
}

// An op's results may not share memory with its arguments, or with each other.
Tensor fresh_copy(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true).contiguous();
}

}  // namespace

Tensor activate(const Tensor& x, Activation activation) {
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

Tensor gemm(const Call& call) { return std::get<0>(evaluate(call)); }

TensorPair gemm_saving(const Call& call) {
  const auto [output, sum] = evaluate(call);
  const at::ScalarType dtype = result_dtype(call.a.scalar_type());
  return {output, call.activation == Activation::None ? fresh_copy(sum, dtype) : sum.to(dtype).contiguous()};
}

TensorPair epilogue_backward(const BackwardCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor gradient = call.incoming;
  if (call.activation != Activation::None) {
    const at::ScalarType dtype = is_16_bit(call.dtype) ? at::kFloat : call.dtype;
    gradient = activate_backward(call.preactivation.to(dtype), call.activation, gradient.to(dtype));
  }

  const auto unwanted = [&] { return gradient.new_empty({0}, call.dtype); };
  const auto wanted_gradient = [&] {
    return call.activation == Activation::None ? fresh_copy(gradient, call.dtype)
                                               : gradient.to(call.dtype).contiguous();
  };
  const auto sum_of_rows = [&] { return gradient.unsqueeze(0).flatten(0, -2).sum(0).to(call.dtype); };
  return {call.wants_gradient ? wanted_gradient() : unwanted(), call.wants_bias_gradient ? sum_of_rows() : unwanted()};
}

}  // namespace warpgemm::ops::reference
