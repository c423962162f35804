// The arguments of a user's formula, or of its derivative, as a pass of its own.
#pragma once

#include "warpgemm/core/matrix.h"

namespace warpgemm::pass {

// An output of a smaller span than a tile is a sum, of which each block leaves its share, in fp32:
//
//   for each row                    rows x column_blocks()
//   for each column, or for all     row_blocks() x columns
struct FormulaArguments {
  static constexpr int kMostMatrices = 11;  // two products, eight tensors, and the incoming gradient
  static constexpr int kThreads = 256, kBlockRows = 64, kBlockColumns = 256;
  static constexpr int kSharedBytes = kThreads / kWarpSize * kBlockColumns * int{sizeof(float)};

  int rows = 0, columns = 0;
  Matrix inputs[kMostMatrices], outputs[kMostMatrices];

  [[nodiscard]] WARPGEMM_HOST_DEVICE int row_blocks() const { return ceil_div(rows, kBlockRows); }
  [[nodiscard]] WARPGEMM_HOST_DEVICE int column_blocks() const { return ceil_div(columns, kBlockColumns); }
};

}  // namespace warpgemm::pass
