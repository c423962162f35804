// A product on a GPU for which there is no kernel of ours: cuBLAS multiplies, and ATen applies the epilogue.
//
// The reference definition must be differentiable, so it widens the operands wherever the results are to be wider than
// they are, and then leaves the tensor cores. Here, below autograd, cuBLAS multiplies the operands as they are.
#pragma once

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>

#include "ops/linear/reference.h"

namespace warpgemm::ops::vendor {

// `_int_mm` takes more than 16 rows, and an N and a K that are multiples of 8. Its fast kernels need multiples of 16.
inline Tensor integer_product(const Tensor& a, const Tensor& b) {
  const auto padded = [](const Tensor& matrix, std::int64_t rows) {
    const std::int64_t more_columns = round_up<std::int64_t>(matrix.size(1), 16) - matrix.size(1);
    const std::int64_t more_rows = rows - matrix.size(0);
    const bool is_ready = more_columns == 0 && more_rows == 0 && matrix.storage_offset() % 16 == 0;
    return (is_ready ? matrix : at::constant_pad_nd(matrix, {0, more_columns, 0, more_rows})).contiguous();
  };
  const Tensor left = padded(a, std::max<std::int64_t>(a.size(0), 32));
  const Tensor right = padded(b, round_up<std::int64_t>(b.size(0), 16));
  return at::_int_mm(left, right.t()).narrow(0, 0, a.size(0)).narrow(1, 0, b.size(0));
}

// a @ b.mT in int32 or fp32, with any leading dimensions merged.
inline Tensor wide_product(const Tensor& a, const Tensor& b) {
  if (b.dim() > 2) return at::bmm(a.flatten(0, -3), b.flatten(0, -3).mT(), at::kFloat);
  const Tensor rows = as_rows(a);
  return a.scalar_type() == at::kChar ? integer_product(rows, b) : at::mm(rows, b.t(), at::kFloat);
}

// Whether the results are wider than the operands, and PyTorch has such a product for this compute capability.
inline bool has_wide_product(const Call& call, int capability) {
  const at::ScalarType dtype = call.a.scalar_type();
  if (call.request.batch_invariant || call.a.numel() == 0 || call.b.numel() == 0 || is_constant(call.alpha, 0))
    return false;
  if (dtype != at::kHalf && capability < static_cast<int>(Arch::Sm80)) return false;
  return dtype == at::kChar ? call.b.dim() == 2 : is_16_bit(dtype) && call.out_dtype == at::kFloat;
}

// The output, and with `saves` the activation's argument, of a call that has_wide_product.
inline TensorPair gemm(const Call& call, bool saves) {
  const reference::NoAutocast no_autocast;
  Tensor acc = wide_product(call.a, call.b).contiguous().view_symint(call.output_sizes());
  const auto factor = [&](const c10::Scalar& value) { return acc.is_floating_point() ? value : value.toLong(); };
  if (!is_constant(call.alpha, 1)) acc.mul_(factor(call.alpha));
  if (call.bias.defined()) acc.add_(call.bias);
  if (call.c.defined() && !is_constant(call.beta, 0)) acc.add_(call.c, factor(call.beta));
  const Tensor saved = saves ? acc.to(result_dtype(call.a.scalar_type()), false, /*copy=*/true) : Tensor();
  Tensor output = reference::activate(acc, call.activation);
  if (call.residual.defined()) output.add_(call.residual);
  return {output, saved};
}

}  // namespace warpgemm::ops::vendor
