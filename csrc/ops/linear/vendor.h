// A Call whose product is left to ATen: cuBLAS multiplies, and one pass of ours applies the epilogue.
//
// The reference definition must be differentiable, so it widens the operands wherever the results are to be wider than
// they are, and then leaves the tensor cores. Here, below autograd, cuBLAS multiplies the operands as they are.
#pragma once

#include <ATen/ops/_int_mm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>

#include <span>

#include "ops/linear/product.h"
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

// Whether PyTorch has a product of these operands whose results are wider than they are.
inline bool has_wide_product(const Gpu& gpu, at::ScalarType dtype) {
  return dtype == at::kHalf || gpu.machine().device.capability >= static_cast<int>(Arch::Sm80);
}

// Whether `gemm` takes the call. The reference definition serves the others.
inline bool takes(const Gpu& gpu, const Call& call) {
  const at::ScalarType dtype = call.a.scalar_type();
  if (call.request.batch_invariant || call.a.numel() == 0 || call.b.numel() == 0 || is_constant(call.alpha, 0))
    return false;
  if (call.out_dtype == dtype) return gpu.has_code();
  return has_wide_product(gpu, dtype) && (dtype != at::kChar || call.b.dim() == 2);
}

// The epilogue in ATen's own passes, on a wide product: for integers, and for a GPU that the build lacks.
inline TensorPair finish_in_aten(Tensor acc, const Call& call, bool saves) {
  const auto factor = [&](const c10::Scalar& value) { return acc.is_floating_point() ? value : value.toLong(); };
  if (!is_constant(call.alpha, 1)) acc.mul_(factor(call.alpha));
  if (call.bias.defined()) acc.add_(call.bias);
  if (call.c.defined() && !is_constant(call.beta, 0)) acc.add_(call.c, factor(call.beta));
  const Tensor saved = saves ? acc.to(result_dtype(call.a.scalar_type()), false, /*copy=*/true) : Tensor();
  Tensor output = reference::activate(acc, call.activation);
  if (call.residual.defined()) output.add_(call.residual);
  return {output, saved};
}

// The product becomes the activation's argument if it is that already, and otherwise the output.
inline TensorPair finish_in_pass(const Gpu& gpu, Tensor acc, Call call, bool saves) {
  const at::ScalarType dtype = call.a.scalar_type();
  const Folding rows = rows_of(acc);
  auto epilogue = linear_epilogue_of(call, rows);
  if (!saves && epilogue.only_scales() && is_constant(call.alpha, 1)) return {acc, Tensor()};
  const bool is_saved = saves && acc.scalar_type() == dtype && !epilogue.c;
  Tensor output = is_saved ? at::empty_like(acc) : acc;
  Tensor saved = is_saved ? acc : (saves ? gpu.allocate(acc.sizes(), dtype) : Tensor());
  epilogue.output = rows.view(output);
  if (!is_saved) epilogue.preactivation = rows.view(saved);
  gpu.launch_pass(pass::StoredAccumulator{.extent = extent_of(acc), .first = rows.view(acc)}, epilogue,
                  data_type(dtype));
  return {output, saved};
}

// The output, and with `saves` the activation's argument. cuBLAS adds the products of `terms` to that of the call,
// which must then have a matrix for its b, and results of its operands' dtype.
inline TensorPair gemm(const Gpu& gpu, Call call, bool saves, std::span<const Call> terms = {}) {
  const reference::NoAutocast no_autocast;
  if (call.out_dtype != call.a.scalar_type()) {
    const Tensor acc = at::_unsafe_view_symint(wide_product(call.a, call.b).contiguous(), call.output_sizes());
    return acc.is_floating_point() && gpu.has_code() ? finish_in_pass(gpu, acc, std::move(call), saves)
                                                     : finish_in_aten(acc, call, saves);
  }
  const Tensor acc = reference::product(call.a, call.b, call.bias, call.alpha).contiguous();
  for (const Call& term : terms) {
    if (term.a.defined()) as_rows(acc).addmm_(as_rows(term.a), term.b.t());
  }
  call.bias = Tensor();
  call.alpha = 1;
  return finish_in_pass(gpu, acc, std::move(call), saves);
}

}  // namespace warpgemm::ops::vendor
