// The ops in plain ATen calls.
#include "reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

#include "modes.h"

namespace warpgemm::ops::reference {
namespace {

constexpr double kQuickGeluScale = 1.702;

Tensor activate_whole(const Tensor& x, Activation activation) {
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

// An op's results may not share memory with its arguments, or with each other.
Tensor fresh_copy(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous).contiguous();
}

// The bits that ATen gives a row depend on how many there are, and on where it lies in memory. So for batch invariance
// each row is computed alone, from copies: `function(row's number, its row of each tensor)`, which all have one shape
// but for their last dimension.
template <class Function, class... Tensors>
Tensor row_by_row(c10::IntArrayRef result_sizes, Function function, const Tensors&... tensors) {
  const std::int64_t count = c10::multiply_integers(result_sizes.slice(0, result_sizes.size() - 1));
  const std::tuple matrices(tensors.reshape({count, tensors.size(-1)})...);
  std::vector<Tensor> rows;
  rows.reserve(count);
  for (std::int64_t row = 0; row < count; ++row) {
    const auto alone = [&](const Tensor& matrix) { return fresh_copy(matrix.narrow(0, row, 1), matrix.scalar_type()); };
    rows.push_back(std::apply([&](const auto&... each) { return function(row, alone(each)...); }, matrices));
  }
  return at::cat(rows).view(result_sizes);
}

bool goes_by_rows(const Tensor& input, bool batch_invariant) {
  if (!batch_invariant) return false;
  const plan::Request request{.batch_invariant = true};
  if (is_under_torch_func()) check_aten_may_run(request, "under torch.func");
  if (input.is_cuda())
    check_aten_may_run(request,
                       "for complex dtypes, forward-mode AD, higher derivatives or a GPU that the build lacks");
  return c10::multiply_integers(input.sizes().slice(0, input.dim() - 1)) > 0;
}

// alpha * a @ b.mT + bias
Tensor product(const Tensor& a, const Tensor& b, const Tensor& bias, const c10::Scalar& alpha) {
  if (b.dim() == 2 && is_constant(alpha, 1)) return at::linear(a, b, bias);
  const Tensor scaled = at::_unsafe_view_symint(scaled_product(a, b, alpha), Call{.a = a, .b = b}.output_sizes());
  return bias.defined() ? scaled + bias : scaled;
}

Tensor product_by_rows(const Tensor& a, const Tensor& b, const Tensor& bias, const Call& call) {
  c10::DimVector sizes(a.sizes());
  sizes.back() = b.size(-2);
  const std::int64_t rows_each = b.dim() == 2 ? INT64_MAX : a.size(-2);
  const Tensor all = b.unsqueeze(0).flatten(0, -3);
  Tensor own;
  return row_by_row(
      sizes,
      [&](std::int64_t number, const Tensor& row) {
        if (number % rows_each == 0) own = fresh_copy(all[number / rows_each], b.scalar_type());
        return product(row, own, bias, call.alpha);
      },
      a);
}

// A GPU's element-wise kernels treat every element alike.
bool elements_go_by_rows(const Tensor& input, bool batch_invariant) {
  return !input.is_cuda() && input.dim() > 0 && goes_by_rows(input, batch_invariant);
}

Tensor activate_backward(const Tensor& x, Activation activation, const Tensor& gradient, bool batch_invariant) {
  if (!elements_go_by_rows(x, batch_invariant)) return activate_backward(x, activation, gradient);
  const auto of_row = [&](std::int64_t /*number*/, const Tensor& row, const Tensor& incoming) {
    return activate_backward(row, activation, incoming);
  };
  return row_by_row(x.sizes(), of_row, x, gradient);
}

// The output and the activation's argument, both in `dtype`.
TensorPair evaluate(const Call& call, at::ScalarType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);  // the public op has done it
  const Tensor a = call.a.to(dtype);
  const Tensor b = call.b.to(dtype);
  const Tensor bias = call.bias.defined() ? call.bias.to(dtype) : Tensor();

  const bool by_rows = goes_by_rows(a, call.request.batch_invariant);
  Tensor sum = by_rows ? product_by_rows(a, b, bias, call) : product(a, b, bias, call.alpha);
  if (call.c.defined() && !is_constant(call.beta, 0))
    sum = by_rows ? sum + call.c.to(dtype) * call.beta : sum.add(call.c, call.beta);
  const Tensor output = activate(sum, call.activation, by_rows);
  return {call.residual.defined() ? output + call.residual : output, sum};
}

// An int32 wraps, as the kernels' sums do.
Tensor rounded(const Tensor& value, at::ScalarType dtype) {
  return (dtype == at::kInt ? value.to(at::kLong) : value).to(dtype).contiguous();
}

at::ScalarType sum_dtype(at::ScalarType dtype) { return is_16_bit(dtype) ? at::kFloat : dtype; }

// That of a fused call on this operand.
at::ScalarType fused_dtype(const Tensor& a) { return a.is_cpu() ? sum_dtype(a.scalar_type()) : a.scalar_type(); }

}  // namespace

Tensor activate(const Tensor& x, Activation activation, bool batch_invariant) {
  if (activation != Activation::None && elements_go_by_rows(x, batch_invariant)) {
    return row_by_row(
        x.sizes(), [&](std::int64_t /*number*/, const Tensor& row) { return activate_whole(row, activation); }, x);
  }
  return activate_whole(x, activation);
}

bool is_under_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

Tensor gemm(const Call& call) { return rounded(std::get<0>(evaluate(call, compute_dtype(call))), call.out_dtype); }

TensorPair gemm_saving(const Call& call) {
  const auto [output, sum] = evaluate(call, compute_dtype(call));
  const at::ScalarType dtype = result_dtype(call.a.scalar_type());
  return {rounded(output, call.out_dtype),
          call.activation == Activation::None ? fresh_copy(sum, dtype) : rounded(sum, dtype)};
}

TensorPair gemm_summing(const Call& call) {
  check_can_sum_rows(call);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return {gemm(call), call.a.sum(1)};
}

TensorPair epilogue_backward(const BackwardCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor gradient = call.incoming;
  if (call.activation != Activation::None) {
    const at::ScalarType dtype = sum_dtype(call.dtype);
    gradient =
        activate_backward(call.preactivation.to(dtype), call.activation, gradient.to(dtype), call.batch_invariant);
  }

  const auto unwanted = [&] { return gradient.new_empty({0}, call.dtype); };
  const auto wanted_gradient = [&] {
    return call.activation == Activation::None ? fresh_copy(gradient, call.dtype)
                                               : gradient.to(call.dtype).contiguous();
  };
  const auto sum_of_rows = [&] { return gradient.unsqueeze(0).flatten(0, -2).sum(0).to(call.dtype); };
  return {call.wants_gradient ? wanted_gradient() : unwanted(), call.wants_bias_gradient ? sum_of_rows() : unwanted()};
}

TensorTriple gated(const GatedCall& call) {
  const at::ScalarType dtype = call.gate.out_dtype;
  const auto [activated, gate] = evaluate(call.gate, fused_dtype(call.gate.a));
  const Tensor up = std::get<0>(evaluate(call.up, fused_dtype(call.gate.a)));
  const auto saved = [&](const Tensor& sum) { return call.saves ? rounded(sum, dtype) : sum.new_empty({0}, dtype); };
  return {rounded(activated * up, dtype), saved(gate), saved(up)};
}

Tensor gemm_pair(const PairCall& call) {
  const auto value = [](const Call& term) { return std::get<0>(evaluate(term, fused_dtype(term.a))); };
  return rounded(value(call.first) + value(call.second), call.first.out_dtype);
}

TensorTriple hidden_backward(const HiddenBackwardCall& call) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = call.incoming.scalar_type();
  const Tensor unrounded =
      call.b.defined() ? std::get<0>(evaluate(call.product(), fused_dtype(call.incoming))) : call.incoming;
  const Tensor incoming = unrounded.to(sum_dtype(dtype));
  const Tensor gate = call.preactivation.to(sum_dtype(dtype));
  const Tensor& up = call.up_preactivation;

  const bool is_invariant = call.request.batch_invariant;
  const Tensor activated = activate(gate, call.activation, is_invariant);
  const Tensor of_gate =
      activate_backward(gate, call.activation, up.defined() ? incoming * up : incoming, is_invariant);
  const auto absent = [&] { return gate.new_empty({0}, dtype); };
  return {fresh_copy(of_gate, dtype), up.defined() ? rounded(incoming * activated, dtype) : absent(),
          call.wants_hidden ? fresh_copy(up.defined() ? activated * up : activated, dtype) : absent()};
}

}  // namespace warpgemm::ops::reference
