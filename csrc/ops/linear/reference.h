// A Call in plain, differentiable ATen calls.
#pragma once

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/linear.h>

#include "ops/common/activation.h"
#include "ops/linear/call.h"

namespace warpgemm::ops::reference {

// As the kernels do, a fused call on 16-bit operands computes in fp32 and rounds once. On an accelerator that would
// leave the tensor cores, so there each step rounds, as in eager PyTorch, unless fp32 is what was asked for.
inline at::ScalarType compute_dtype(const Call& call) {
  if (call.a.scalar_type() == at::kChar) return at::kDouble;  // exact, and every device multiplies it
  const bool fused = call.c.defined() || call.residual.defined() || call.activation != Activation::None ||
                     !is_constant(call.alpha, 1) || (call.bias.defined() && call.b.dim() > 2);
  const bool widens = is_16_bit(call.a.scalar_type()) && (call.out_dtype == at::kFloat || (fused && call.a.is_cpu()));
  return widens ? at::kFloat : call.a.scalar_type();
}

// alpha * a @ b.mT as a batch of matrices. BLAS scales before it rounds, so an fp16 sum does not overflow first.
inline Tensor scaled_product(const Tensor& a, const Tensor& b, const c10::Scalar& alpha) {
  const Tensor left = b.dim() == 2 ? as_rows(a).unsqueeze(0) : a.flatten(0, -3);
  const Tensor right = b.unsqueeze(0).flatten(0, -3).mT();
  return a.new_zeros({}).baddbmm(left, right, /*beta=*/0, alpha);
}

// alpha * a @ b.mT + bias
inline Tensor product(const Tensor& a, const Tensor& b, const Tensor& bias, const c10::Scalar& alpha) {
  if (b.dim() == 2 && is_constant(alpha, 1)) return at::linear(a, b, bias);
  const Tensor scaled = at::_unsafe_view_symint(scaled_product(a, b, alpha), Call{.a = a, .b = b}.output_sizes());
  return bias.defined() ? scaled + bias : scaled;
}

inline Tensor product_by_rows(const Tensor& a, const Tensor& b, const Tensor& bias, const Call& call) {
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

// The output and the activation's argument, both in `dtype`.
inline TensorPair evaluate(const Call& call, at::ScalarType dtype) {
  const NoAutocast no_autocast;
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

}  // namespace warpgemm::ops::reference
