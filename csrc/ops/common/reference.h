// What the ops' reference definitions share: rounding, and batch invariance on top of ATen.
#pragma once

#include <ATen/ops/cat.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <vector>

#include "ops/common/modes.h"

namespace warpgemm::ops::reference {

// The public op has autocast the arguments, so while this lives, ATen does not.
struct NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

// An op's results may not share memory with its arguments, or with each other.
inline Tensor fresh_copy(const Tensor& tensor, at::ScalarType dtype) {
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

inline bool goes_by_rows(const Tensor& input, bool batch_invariant) {
  if (!batch_invariant) return false;
  const plan::Request request{.batch_invariant = true};
  if (is_under_torch_func()) check_aten_may_run(request, "under torch.func");
  if (input.is_cuda())
    check_aten_may_run(request,
                       "for complex dtypes, forward-mode AD, higher derivatives or a GPU that the build lacks");
  return c10::multiply_integers(input.sizes().slice(0, input.dim() - 1)) > 0;
}

// An int32 wraps, as the kernels' accumulators do.
inline Tensor rounded(const Tensor& value, at::ScalarType dtype) {
  return (dtype == at::kInt ? value.to(at::kLong) : value).to(dtype).contiguous();
}

inline at::ScalarType accumulator_dtype(at::ScalarType dtype) { return is_16_bit(dtype) ? at::kFloat : dtype; }

// The dtype in which a fused call on this operand computes.
inline at::ScalarType fused_dtype(const Tensor& a) {
  return a.is_cpu() ? accumulator_dtype(a.scalar_type()) : a.scalar_type();
}

}  // namespace warpgemm::ops::reference
