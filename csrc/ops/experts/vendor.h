// Grouped products that are left to ATen.
#pragma once

#include <ATen/ops/_grouped_mm.h>

#include "ops/common/vectors.h"

namespace warpgemm::ops::vendor {

// Whether the request allows PyTorch's kernel, and that takes so many groups of operands like `x`, whose other sides
// have these sizes.
inline bool has_grouped_product(const Gpu& gpu, const Tensor& x, std::int64_t groups,
                                std::initializer_list<std::int64_t> sides, const plan::Request& request) {
  constexpr std::int64_t kMostGroups = 1023;
  const auto is_whole_vectors = [&](std::int64_t size) {
    return size > 0 && size * x.element_size() % kVectorBytes == 0;
  };
  return x.scalar_type() == at::kBFloat16 && plan::aten_has_grouped_kernel(gpu.machine().device.capability) &&
         !request.insists() && !request.batch_invariant && groups <= kMostGroups &&
         std::ranges::all_of(sides, is_whole_vectors);
}

// The tensor, or a copy if it is broadcast or unaligned.
inline Tensor with_whole_rows(const Tensor& tensor) {
  const Tensor aligned = with_vector_rows(tensor);
  const bool is_regular = aligned.stride(-2) >= aligned.size(-1) && aligned.stride(-2) % 8 == 0 &&
                          (aligned.dim() == 2 || aligned.stride(0) % 8 == 0);
  return is_regular ? aligned : aligned.clone(at::MemoryFormat::Contiguous);
}

// Each group of `a`'s rows, times the transpose of its own matrix of `b`. Rows after the last group hold anything.
inline Tensor grouped_by_rows(const Tensor& a, const Tensor& b, const Tensor& ends) {
  return at::_grouped_mm(with_whole_rows(a), b.stride(-2) == 1 ? with_whole_rows(b.mT()) : with_whole_rows(b).mT(),
                         ends);
}

// For each group of the rows that both have, `a.T @ b`.
inline Tensor grouped_along_k(const Tensor& a, const Tensor& b, const Tensor& ends) {
  return at::_grouped_mm(with_whole_rows(a).mT(), with_whole_rows(b), ends);
}

// A user's offsets as our kernels read them. PyTorch's would trap on any that fall, or lie outside the rows.
inline Tensor rising(const Tensor& offsets, std::int64_t rows) { return std::get<0>(offsets.clamp(0, rows).cummax(0)); }

}  // namespace warpgemm::ops::vendor
