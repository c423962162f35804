// Presents tensors of any rank to the kernels, which know one batch dimension, rows and columns.
#pragma once

#include <c10/util/accumulate.h>

#include "ops/common/arguments.h"
#include "warpgemm/core/matrix.h"

namespace warpgemm::ops {

inline DataType data_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return DataType::Float16;
    case at::kBFloat16: return DataType::BFloat16;
    case at::kFloat: return DataType::Float32;
    case at::kDouble: return DataType::Float64;
    case at::kByte:  // pairs of int4
    case at::kChar: return DataType::Int8;
    case at::kInt: return DataType::Int32;
    case at::kFloat8_e4m3fn: return DataType::Float8E4M3;
    case at::kFloat8_e5m2: return DataType::Float8E5M2;
    default: TORCH_CHECK_TYPE(false, "warpgemm: no kernel takes a tensor of ", dtype_name(dtype));
  }
}

// Raises if a size is more than the kernels' coordinates can hold.
inline int checked_extent(std::int64_t size, std::string_view name) {
  TORCH_CHECK_VALUE(size <= kMaxExtent, "warpgemm: the product has ", size, " ", name, ", but the limit is ",
                    kMaxExtent);
  return static_cast<int>(size);
}

inline c10::IntArrayRef leading_sizes(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); }

// Merges leading dimensions: those before `split` into the batch, and the rest into the rows.
class Folding {
 public:
  Folding(c10::IntArrayRef leading, std::size_t split) : leading_(leading), split_(split) {}

  [[nodiscard]] int batch() const {
    return checked_extent(c10::multiply_integers(c10::IntArrayRef(leading_).slice(0, split_)), "matrices in its batch");
  }
  [[nodiscard]] int rows() const {
    return checked_extent(c10::multiply_integers(c10::IntArrayRef(leading_).slice(split_)), "rows");
  }

  // Whether the tensor's strides allow that without a copy.
  [[nodiscard]] bool merges(const Tensor& tensor) const {
    return !tensor.defined() || (merged_stride(tensor, 0, split_) && merged_stride(tensor, split_, leading_.size()));
  }

  // `tensor` broadcasts to the leading dimensions and one more. If its strides do not merge, it is replaced by a
  // contiguous copy. An undefined tensor gives an absent matrix.
  Matrix view(Tensor& tensor) const {
    if (!tensor.defined()) return {};
    if (!merges(tensor)) {
      c10::DimVector sizes = leading_;
      sizes.push_back(tensor.size(-1));
      tensor = tensor.expand(sizes).contiguous();
    }
    // Inputs are only read; asking for a mutable pointer would copy a tensor that is shared copy-on-write.
    return {.data = const_cast<void*>(tensor.const_data_ptr()),
            .type = data_type(tensor.scalar_type()),
            .batch_stride = merged_stride(tensor, 0, split_).value_or(0),
            .row_stride = merged_stride(tensor, split_, leading_.size()).value_or(0),
            .column_stride = broadcast_stride(tensor, 0)};
  }

 private:
  // The stride of a dimension that is counted back from the last; zero where the tensor is broadcast along it.
  static std::int64_t broadcast_stride(const Tensor& tensor, std::int64_t from_last) {
    const std::int64_t dimension = tensor.dim() - 1 - from_last;
    return dimension < 0 || tensor.size(dimension) == 1 ? 0 : tensor.stride(dimension);
  }

  [[nodiscard]] std::optional<std::int64_t> merged_stride(const Tensor& tensor, std::size_t first,
                                                          std::size_t last) const {
    std::int64_t stride = 0;
    std::int64_t count = 1;
    for (std::size_t dimension = last; dimension-- > first;) {
      if (leading_[dimension] <= 1) continue;
      const std::int64_t own = broadcast_stride(tensor, static_cast<std::int64_t>(leading_.size() - dimension));
      if (count == 1) stride = own;
      if (own != stride * count) return std::nullopt;
      count *= leading_[dimension];
    }
    return stride;
  }

  c10::DimVector leading_;
  std::size_t split_;
};

// Every leading dimension of a tensor as rows, for a pass.
inline Folding rows_of(const Tensor& tensor) { return {leading_sizes(tensor), 0}; }

// A vector as one row.
inline Matrix row_view(Tensor& vector) { return Folding({}, 0).view(vector); }

// Of a tensor that is contiguous or has at most two dimensions, and so is never copied.
inline Matrix matrix_of(Tensor tensor) { return tensor.defined() ? rows_of(tensor).view(tensor) : Matrix(); }

// A vector with one value for each row.
inline Matrix column_of(const Tensor& vector) { return matrix_of(vector).transposed(); }

// The rows and columns of rows_of. It raises past the limit, so a pass asks before it allocates.
inline Extent extent_of(const Tensor& tensor) {
  return {.batch = 1, .rows = rows_of(tensor).rows(), .columns = checked_extent(tensor.size(-1), "columns")};
}

}  // namespace warpgemm::ops
