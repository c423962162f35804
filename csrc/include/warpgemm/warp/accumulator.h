// Which sums a thread holds. mma.sync and wgmma agree on this, so one epilogue serves both.
#pragma once

#include "warpgemm/core/macros.h"

namespace warpgemm::warp {

// 16 rows by `Columns` of fp32 sums, spread over a warp. In each block of eight columns a lane holds two adjacent
// columns of two rows:
//
//            columns 0 1   2 3   4 5   6 7
//   row 0      lane   0     1     2     3      values 0 and 1
//   row 1             4     5     6     7
//   ...
//   row 8             0     1     2     3      values 2 and 3
//
// The blocks start `BlockStride` columns apart; where that is more than eight, other warps' blocks lie between them.
template <int Columns, int BlockStride = 8>
struct Strip {
  static_assert(Columns % 8 == 0);
  static constexpr int kRows = 16, kColumns = Columns, kValues = Columns / 2;
  static constexpr int kBlockStride = BlockStride, kSpan = Columns / 8 * BlockStride;

  float values[kValues];

  template <class Function>
  WARPGEMM_HOST_DEVICE void transform(Function function) {
    for (float& value : values) value = function(value);
  }

  static WARPGEMM_HOST_DEVICE constexpr int row(int lane, int value) { return lane / 4 + value / 2 % 2 * 8; }
  static WARPGEMM_HOST_DEVICE constexpr int column(int lane, int value) {
    return value / 4 * BlockStride + lane % 4 * 2 + value % 2;
  }
};

// A warp's share of a tile: `Strips` strips, one every `StripStride` rows.
template <int Strips, int Columns, int StripStride, int BlockStride = 8>
struct Accumulator {
  static constexpr int kStrips = Strips, kColumns = Columns, kStripStride = StripStride, kBlockStride = BlockStride;

  Strip<Columns, BlockStride> strips[Strips];

  WARPGEMM_HOST_DEVICE void clear() {
    for (auto& strip : strips) strip = {};
  }
};

}  // namespace warpgemm::warp
