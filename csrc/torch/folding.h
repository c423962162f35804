// Presents tensors of any rank to the kernels, which know one batch dimension, rows and columns.
#pragma once

#include <optional>

#include "call.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::ops {

// Raises if the kernels have no such type.
DataType data_type(at::ScalarType dtype);

// Merges leading dimensions: those before `split` into the batch, and the rest into the rows.
class Folding {
 public:
  Folding(c10::IntArrayRef leading, std::size_t split) : leading_(leading), split_(split) {}

  // The folding that copies least. A shared b lets the batch and the rows be divided anywhere.
  static Folding choose(const Call& call);

  [[nodiscard]] int batch() const;
  [[nodiscard]] int rows() const;

  // `tensor` broadcasts to the leading dimensions and one more. If its strides do not merge, it is replaced by a
  // contiguous copy. An undefined tensor gives an absent matrix.
  Matrix view(Tensor& tensor) const;

 private:
  [[nodiscard]] bool merges(const Tensor& tensor) const;
  [[nodiscard]] std::optional<std::int64_t> merged_stride(const Tensor& tensor, std::size_t first,
                                                          std::size_t last) const;

  c10::DimVector leading_;
  std::size_t split_;
};

// Raises if a size is more than the kernels' coordinates can hold.
int checked_extent(std::int64_t size, std::string_view name);

// The call's product, without its outputs. The Gemm points into the call's tensors, which may have been replaced.
Gemm describe(Call& call, const Folding& folding);

}  // namespace warpgemm::ops
