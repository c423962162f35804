// The stored forms of a packed weight of N rows and K columns. Users keep them in files, so they never change.
//
// Each has a row of values for each row of the weight. Three also have metadata: a word for each row in each group
// of columns, stored by group, so that any run of rows is contiguous. Rows of both are padded to whole vectors.
//
//   Sparse  values    the two kept elements of each four, in order
//           metadata  64 bits for 64 columns, four for each four columns, lowest first: the index of the first kept
//                     element in two bits, and the second's above them
//   Int8    values    the integers, unpadded
//   Int4    values    numbers from 0 to 15, in blocks of 32 columns and four 32-bit words: column 8 j + 2 t + h of a
//                     block is in word t, at bit 4 j + 16 h. So a shift and a mask give two adjacent columns
//           metadata  an fp32 scale whose lowest byte is replaced by the zero point, for 32, 64 or 128 columns
//
// Int8Groups has the values of Int8, and the metadata of Int4 with a signed zero point. Float8Blocks has e4m3 values,
// unpadded, and a row-major matrix of fp32 scales, one for each 128 x 128 of them. Its activations are e4m3 too.
#pragma once

#include <cstdint>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"

namespace warpgemm::packed {

inline constexpr int kSparseGroup = 64, kSmallestGroup = 32, kLargestGroup = 128, kScaledBlock = 128;

WARPGEMM_HOST_DEVICE constexpr bool has_zero_points(Packing packing) {
  return packing == Packing::Int4 || packing == Packing::Int8Groups;
}

// The base-2 logarithm of a group size, which is 32, 64 or 128.
WARPGEMM_HOST_DEVICE constexpr int group_bits(int group) { return 5 + (group / 64); }

WARPGEMM_HOST_DEVICE constexpr int value_bytes(Packing packing) { return packing == Packing::Sparse ? 2 : 1; }

WARPGEMM_HOST_DEVICE constexpr int columns_per_value(Packing packing) {
  return packing == Packing::Sparse || packing == Packing::Int4 ? 2 : 1;
}

// The size of a word of metadata; zero if there is none.
WARPGEMM_HOST_DEVICE constexpr int word_bytes(Packing packing) {
  if (packing == Packing::Sparse) return 8;
  return has_zero_points(packing) ? 4 : 0;
}

// The number of stored values in a row, with its padding. `Size` may be symbolic.
template <class Size>
WARPGEMM_HOST_DEVICE constexpr Size value_count(Packing packing, const Size& columns) {
  if (columns_per_value(packing) == 1) return columns;
  const int per_vector = 16 / value_bytes(packing);
  return (columns + ((2 * per_vector) - 1)) / (2 * per_vector) * per_vector;
}

// The number of words of metadata in each group, with their padding.
template <class Size>
WARPGEMM_HOST_DEVICE constexpr Size word_count(Packing packing, const Size& rows) {
  const int per_vector = packing == Packing::Sparse ? 2 : 4;
  return (rows + (per_vector - 1)) / per_vector * per_vector;
}

// Past an edge, loaders fill in zeros, which as sparse metadata keep the first element twice: undefined for the
// instructions. This moves every second index that is 0 to 1, and changes nothing valid.
WARPGEMM_HOST_DEVICE constexpr std::uint32_t made_valid(std::uint32_t indices) {
  return indices | (~indices >> 1U & 0x44444444U);
}

inline constexpr std::uint32_t kZeroPointMask = 0xff;

}  // namespace warpgemm::packed
