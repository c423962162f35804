// Compile-time shapes and the integer arithmetic of tiling.
#pragma once

#include "warpgemm/core/macros.h"

namespace warpgemm {

inline constexpr int kWarpSize = 32;

// The extent of a product: M rows of A, N rows of B, and the K that they share.
template <int M, int N, int K = 1>
struct Shape {
  static constexpr int kM = M, kN = N, kK = K;
};

template <class AnyShape, bool Swaps>
using Swapped = Shape<Swaps ? AnyShape::kN : AnyShape::kM, Swaps ? AnyShape::kM : AnyShape::kN, AnyShape::kK>;

// The coordinates of an element in a batch of matrices.
struct Position {
  int batch, row, column;

  WARPGEMM_HOST_DEVICE constexpr Position moved(int rows, int columns) const {
    return {batch, row + rows, column + columns};
  }
  WARPGEMM_HOST_DEVICE constexpr Position transposed() const { return {batch, column, row}; }
};

// A kernel's one-dimensional grid.
struct Grid {
  int blocks;
  int cluster_size = 1;
};

template <class Integer>
WARPGEMM_HOST_DEVICE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
WARPGEMM_HOST_DEVICE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace warpgemm
