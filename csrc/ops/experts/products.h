// Grouped products as the kernels see them. Each matrix of a batch is a group's.
#pragma once

#include "ops/common/gpu.h"
#include "warpgemm/epilogue/linear.h"

namespace warpgemm::ops {

// Of a tensor of [groups, rows, columns].
inline Matrix batch_of(Tensor tensor) {
  return tensor.defined() ? Folding(leading_sizes(tensor), 1).view(tensor) : Matrix();
}

// Of a tensor of [groups, columns]: each group's one row.
inline Matrix row_of_each_group(const Tensor& tensor) {
  return tensor.defined() ? batch_of(tensor.unsqueeze(1)) : Matrix();
}

// `ends` must be contiguous, and outlive the launch's call.
inline Groups groups_of(Grouping side, const Tensor& ends) {
  return {.side = side, .count = checked_extent(ends.size(0), "groups"), .ends = ends.const_data_ptr<int>()};
}

// Each group of `rows` rows of `a`, times the transpose of its own matrix of `b`.
inline Problem grouped_by_rows(const Tensor& a, const Tensor& b, const Tensor& ends, std::int64_t rows) {
  const Groups groups = groups_of(Grouping::Rows, ends);
  return {.batch = groups.count,
          .m = checked_extent(rows, "rows"),
          .n = checked_extent(b.size(1), "columns"),
          .k = checked_extent(a.size(1), "terms in each sum"),
          .a = matrix_of(a),
          .b = batch_of(b),
          .groups = groups};
}

// For each group of the rows that both have, `a.T @ b`.
inline Problem grouped_along_k(const Tensor& a, const Tensor& b, const Tensor& ends) {
  const Groups groups = groups_of(Grouping::K, ends);
  return {.batch = groups.count,
          .m = checked_extent(a.size(1), "rows"),
          .n = checked_extent(b.size(1), "columns"),
          .k = checked_extent(a.size(0), "terms in each sum"),
          .a = matrix_of(a).transposed(),
          .b = matrix_of(b).transposed(),
          .groups = groups};
}

// Whether our kernels run the grouped products. One product answers for all: the kernels are built together, for 16-bit
// types from Sm80 on, and a profile has one entry for them.
inline bool has_grouped_kernels(const Tensor& x, const plan::Request& request) {
  if (!is_16_bit(x.scalar_type())) return false;
  static const int kEnd = 0;
  const Matrix operand{.type = data_type(x.scalar_type()), .row_stride = kVectorBytes, .column_stride = 1};
  const Problem any{.m = 1, .n = 1, .k = 1, .a = operand, .b = operand, .groups = {Grouping::Rows, 1, &kEnd}};
  const plan::EpilogueSummary linear{.name = epilogue::Linear<>::kName, .results = operand.type};
  return Gpu(x).plan(any, linear, request, /*has_alternative=*/true).first.kernel != nullptr;
}

}  // namespace warpgemm::ops
