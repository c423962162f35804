// Where the elements of a tile lie in shared memory.
#pragma once

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"
#include "warpgemm/core/packing.h"
#include "warpgemm/core/shape.h"

namespace warpgemm {

// Permutes the 16-byte chunks of rows that are RowBytes long, so that one column of eight consecutive rows covers all
// 32 banks. This is the pattern that TMA and wgmma call the 32-, 64- or 128-byte swizzle. It repeats every 8 *
// RowBytes, and a swizzled buffer is aligned to that.
template <int RowBytes>
WARPGEMM_HOST_DEVICE constexpr int swizzle(int offset_bytes) {
  static_assert(RowBytes == 32 || RowBytes == 64 || RowBytes == 128);
  return offset_bytes ^ ((offset_bytes >> 3) & (RowBytes - 16));
}

// swizzle(origin + step) from swizzle(origin), in one XOR and an addition that folds into the instruction's address.
// `step` moves by multiples of eight rows, and within a row only by bits that are clear in the origin.
template <int RowBytes>
WARPGEMM_HOST_DEVICE constexpr int advance_swizzled(int swizzled_origin, int step_bytes) {
  return (swizzled_origin ^ (step_bytes % RowBytes)) + step_bytes / RowBytes * RowBytes;
}

// One k-tile of an operand: 128 bytes of each of Rows rows, stored as swizzled lines of 128 bytes. TMA, cp.async,
// ldmatrix and wgmma all use this one layout. For 16-bit elements:
//
//   Major::K    one panel of Rows lines; a line holds the 64 k of one row
//   Major::MN   Rows / 64 panels of 64 lines; a line holds 64 rows at one k
//
// An MN-major tile of 96 or 160 rows has panels, and lines, half as wide.
template <int Rows, Major MajorDimension, int ElementBytes = 2>
struct OperandLayout {
  static constexpr Major kMajor = MajorDimension;
  static constexpr int kElementBytes = ElementBytes, kRows = Rows, kTileK = 128 / kElementBytes;
  static constexpr int kLineBytes = kMajor == Major::K || Rows % kTileK == 0 ? 128 : 64;
  static constexpr int kLineElements = kLineBytes / kElementBytes, kPitchBytes = kLineBytes;
  static constexpr int kPanelLines = kMajor == Major::K ? Rows : kTileK;
  static constexpr int kPanelBytes = kPanelLines * kLineBytes;
  static constexpr int kBytes = Rows * kTileK * kElementBytes;
  static constexpr int kPanels = kBytes / kPanelBytes;
  static_assert(Rows % (kMajor == Major::K ? 8 : kLineElements) == 0, "a tile is a whole number of swizzle periods");

  static WARPGEMM_HOST_DEVICE constexpr int unswizzled(int row, int k) {
    if (kMajor == Major::K) return row * kLineBytes + k * kElementBytes;
    return row / kLineElements * kPanelBytes + k * kLineBytes + row % kLineElements * kElementBytes;
  }

  // In bytes from the start of the tile.
  static WARPGEMM_HOST_DEVICE constexpr int offset(int row, int k) { return swizzle<kLineBytes>(unswizzled(row, k)); }

  // offset(row + rows, k + k_offset) from offset(row, k), under the conditions of advance_swizzled.
  static WARPGEMM_HOST_DEVICE constexpr int advance(int origin, int rows, int k_offset) {
    return advance_swizzled<kLineBytes>(origin, unswizzled(rows, k_offset));
  }
};

// A k-tile of a packed operand; TileK is a multiple of 64. It has the values in swizzled K-major panels, and then the
// metadata, with a line of words for each group.
template <int Rows, int TileK, Packing How>
struct PackedLayout {
  struct Values {
    static constexpr Major kMajor = Major::K;
    static constexpr int kElementBytes = packed::value_bytes(How), kRows = Rows;
    static constexpr int kTileK = TileK / packed::columns_per_value(How), kBytes = Rows * kTileK * kElementBytes;
    static constexpr int kLineBytes = kBytes / Rows < 128 ? kBytes / Rows : 128, kPitchBytes = kLineBytes;
    static constexpr int kLineElements = kLineBytes / kElementBytes, kPanelLines = Rows;
    static constexpr int kPanelBytes = Rows * kLineBytes, kPanels = kBytes / kPanelBytes;

    static WARPGEMM_HOST_DEVICE constexpr int unswizzled(int row, int value) {
      return value / kLineElements * kPanelBytes + row * kLineBytes + value % kLineElements * kElementBytes;
    }
    static WARPGEMM_HOST_DEVICE constexpr int offset(int row, int value) {
      return swizzle<kLineBytes>(unswizzled(row, value));
    }
    static WARPGEMM_HOST_DEVICE constexpr int advance(int origin, int rows, int values) {
      return advance_swizzled<kLineBytes>(origin, unswizzled(rows, values));
    }
  };

  static constexpr Packing kPacking = How;
  static constexpr int kRows = Rows, kTileK = TileK, kWordBytes = packed::word_bytes(How);
  static constexpr int kMostGroups = TileK / (How == Packing::Sparse ? packed::kSparseGroup : packed::kSmallestGroup);
  static constexpr int kBytes = round_up(Values::kBytes + kMostGroups * Rows * kWordBytes, 8 * 128);

  static WARPGEMM_HOST_DEVICE constexpr int word_offset(int row, int group) {
    return Values::kBytes + (group * Rows + row) * kWordBytes;
  }
};

// The fp32 scales of a stage of block-scaled operands, which begin at its byte `Start`. Each of `Blocks` runs of 128 k
// has one for each of A's `Rows`, and one for all of B's.
template <int Rows, int Blocks, int Start>
struct BlockScalesLayout {
  static constexpr int kBytes = round_up(Blocks * (Rows + 1) * 4, 8 * 128);

  static WARPGEMM_HOST_DEVICE constexpr int of_a(int row, int block) { return Start + (block * Rows + row) * 4; }
  static WARPGEMM_HOST_DEVICE constexpr int of_b(int block) { return of_a(block, Blocks); }
};

// The same k-tile for SIMT, and for WMMA, which computes its own addresses and cannot follow a swizzle: 16 bytes of
// padding after each line spread a column over the banks instead.
template <int Rows, Major MajorDimension, int ElementBytes>
struct PaddedLayout {
  static_assert(MajorDimension == Major::K, "a padded tile is K-major");
  static constexpr Major kMajor = MajorDimension;
  static constexpr int kElementBytes = ElementBytes, kLineBytes = 128, kPitchBytes = kLineBytes + 16;
  static constexpr int kRows = Rows, kTileK = kLineBytes / kElementBytes, kBytes = Rows * kPitchBytes;

  static WARPGEMM_HOST_DEVICE constexpr int offset(int row, int k) { return row * kPitchBytes + k * kElementBytes; }
};

}  // namespace warpgemm
