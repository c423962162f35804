// Matrices in global memory, and whether they can be accessed in 16-byte vectors.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"
#include "warpgemm/core/shape.h"

namespace warpgemm {

// The width of a vector access, and the alignment that cp.async and TMA ask of addresses and strides.
inline constexpr int kVectorBytes = 16;
inline constexpr int kWordBytes = 4;  // the narrowest cp.async

// Coordinates are 32-bit, and a ragged tile reaches a little past the edge. Offsets in memory are 64-bit.
inline constexpr std::int64_t kMaxExtent = std::int64_t{INT32_MAX} - 1023;

// A batch of matrices in global memory. Strides count elements; a stride of zero broadcasts.
struct Matrix {
  void* data = nullptr;
  DataType type = DataType::Float32;
  std::int64_t batch_stride = 0, row_stride = 0, column_stride = 0;

  bool operator==(const Matrix&) const = default;
  WARPGEMM_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] WARPGEMM_HOST_DEVICE std::int64_t offset_of(Position where) const {
    return (where.batch * batch_stride) + (where.row * row_stride) + (where.column * column_stride);
  }

  template <class Element>
  WARPGEMM_HOST_DEVICE Element* at(Position where) const {
    return static_cast<Element*>(data) + where.batch * batch_stride + where.row * row_stride +
           where.column * column_stride;
  }

  template <class Element>
  WARPGEMM_HOST_DEVICE Element* row_start(int row) const {
    return static_cast<Element*>(data) + row * row_stride;
  }

  [[nodiscard]] Matrix transposed() const { return {data, type, batch_stride, column_stride, row_stride}; }

  // The part that begins at a row and a column. That of an absent matrix is absent.
  [[nodiscard]] Matrix from(int row, int column) const {
    const std::int64_t bytes = ((row * row_stride) + (column * column_stride)) * size_of(type);
    const std::uintptr_t first = data == nullptr ? 0 : std::bit_cast<std::uintptr_t>(data) + bytes;
    return {std::bit_cast<void*>(first), type, batch_stride, row_stride, column_stride};
  }
};

struct Extent {
  int batch, rows, columns;

  [[nodiscard]] Extent transposed() const { return {batch, columns, rows}; }
};

// Whether every row is contiguous and starts on a multiple of `bytes`. The stride of a dimension of size one is never
// used.
inline bool has_aligned_rows(const Matrix& matrix, Extent extent, int bytes) {
  const auto aligned = [&](int size, std::int64_t stride) {
    return size <= 1 || stride * size_of(matrix.type) % bytes == 0;
  };
  return reinterpret_cast<std::uintptr_t>(matrix.data) % bytes == 0 &&
         (extent.columns <= 1 || matrix.column_stride == 1) && aligned(extent.rows, matrix.row_stride) &&
         aligned(extent.batch, matrix.batch_stride);
}

// "Vector rows" are contiguous and 16-byte aligned, as cp.async and TMA need.
inline bool has_vector_rows(const Matrix& matrix, Extent extent) {
  return has_aligned_rows(matrix, extent, kVectorBytes);
}

// The dimension along which an operand, whose columns are K, can be read in vectors; none if it is unaligned.
inline std::optional<Major> vector_major(const Matrix& operand, Extent extent) {
  if (extent.columns == 0 || has_vector_rows(operand, extent)) return Major::K;
  if (has_vector_rows(operand.transposed(), extent.transposed())) return Major::MN;
  return std::nullopt;
}

}  // namespace warpgemm
