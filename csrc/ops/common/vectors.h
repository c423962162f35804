// Prepares tensors for the passes that move only whole, aligned vectors, and adds up those passes' partial sums.
#pragma once

#include "ops/common/gpu.h"

namespace warpgemm::ops {

// The tensor, or a contiguous copy if its rows are not contiguous or do not start on vectors.
inline Tensor with_vector_rows(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  bool is_aligned =
      std::bit_cast<std::uintptr_t>(tensor.const_data_ptr()) % kVectorBytes == 0 && tensor.stride(-1) == 1;
  for (std::int64_t i = 0; i + 1 < tensor.dim(); ++i)
    is_aligned = is_aligned && (tensor.size(i) == 1 || tensor.stride(i) * tensor.element_size() % kVectorBytes == 0);
  return is_aligned ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// A small operand, which the passes read in the dtype of the large ones or in fp32.
inline Tensor beside(const Tensor& small, at::ScalarType dtype) {
  return with_vector_rows(!small.defined() || small.scalar_type() == dtype ? small : small.to(at::kFloat));
}

// Writes the sum of the rows of an fp32 matrix to a contiguous tensor, in a fixed order.
inline void add_up_rows(const Gpu& gpu, const Matrix& partial_sums, int rows, const Tensor& total) {
  const DataType type = data_type(total.scalar_type());
  gpu.launch_pass(
      pass::BiasActivationBackward{.rows = rows,
                                   .columns = static_cast<int>(total.numel()),
                                   .type = type,
                                   .grad_output = partial_sums,
                                   .bias_gradient = {.data = total.data_ptr(), .type = type, .column_stride = 1}});
}

}  // namespace warpgemm::ops
