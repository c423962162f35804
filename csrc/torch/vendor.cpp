// The reference definition must be differentiable, so it widens the operands wherever the sums are to be wider than
// they are. That leaves the tensor cores. Here, below autograd, cuBLAS multiplies them as they are.
#include "vendor.h"

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "reference.h"
#include "warpgemm/core/shape.h"

namespace warpgemm::ops::vendor {
namespace {

// `_int_mm` takes more than 16 rows, and an N and a K that are multiples of 8. Its fast kernels need multiples of 16.
Tensor integer_sums(const Tensor& a, const Tensor& b) {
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
Tensor wide_sums(const Tensor& a, const Tensor& b) {
  if (b.dim() > 2) return at::bmm(a.flatten(0, -3), b.flatten(0, -3).mT(), at::kFloat);
  const Tensor rows = a.unsqueeze(0).flatten(0, -2);
  return a.scalar_type() == at::kChar ? integer_sums(rows, b) : at::mm(rows, b.t(), at::kFloat);
}

// Whether the sums are wider than the operands, and PyTorch has such a product on this GPU.
bool has_wide_product(const Call& call, int capability) {
  const at::ScalarType dtype = call.a.scalar_type();
  if (call.a.numel() == 0 || call.b.numel() == 0 || is_constant(call.alpha, 0)) return false;
  if (dtype != at::kHalf && capability < static_cast<int>(Arch::Sm80)) return false;
  return dtype == at::kChar ? call.b.dim() == 2 : is_16_bit(dtype) && call.out_dtype == at::kFloat;
}

}  // namespace

TensorPair gemm(const Call& call, bool saves, int capability) {
  if (call.request.batch_invariant || !has_wide_product(call, capability))
    return saves ? reference::gemm_saving(call) : TensorPair(reference::gemm(call), Tensor());

  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensor sums = wide_sums(call.a, call.b).contiguous().view_symint(call.output_sizes());
  const auto factor = [&](const c10::Scalar& value) { return sums.is_floating_point() ? value : value.toLong(); };
  if (!is_constant(call.alpha, 1)) sums.mul_(factor(call.alpha));
  if (call.bias.defined()) sums.add_(call.bias);
  if (call.c.defined() && !is_constant(call.beta, 0)) sums.add_(call.c, factor(call.beta));
  const Tensor saved = saves ? sums.to(result_dtype(call.a.scalar_type()), false, /*copy=*/true) : Tensor();
  Tensor output = reference::activate(sums, call.activation);
  if (call.residual.defined()) output.add_(call.residual);
  return {output, saved};
}

}  // namespace warpgemm::ops::vendor
