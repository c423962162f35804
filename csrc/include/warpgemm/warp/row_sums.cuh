// Sums rows of the operand A as its stages pass through shared memory. In a weight's gradient, dy^T x, those are the
// bias's gradient, which so needs no pass of its own.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::warp {

// A warp sees `Fragments` fragments of 16 rows, `FragmentStride` apart. Every tile along a row of the output reads the
// same rows of A, so the tiles divide the fragments among themselves, and none is delayed for long.
template <class Element, class Layout, int Fragments, int FragmentStride>
class RowSums {
  static_assert(Layout::kMajor == Major::MN && Layout::kElementBytes == 2 && Fragments <= 2);

 public:
  float values[4] = {};  // this lane's share of two rows of each fragment

  // `row` is the first fragment's row in the block's tile, which starts at `column` and is `width` wide.
  WARPGEMM_DEVICE void begin_tile(const Problem& problem, int row, int column, int width) {
    const unsigned tile = column / width, tiles = ceil_div(problem.n, width);
    row_ = row;
    if (!problem.row_sums) return;
#pragma unroll
    for (int fragment = 0; fragment < Fragments; ++fragment)
      owns_[fragment] = (row + fragment * FragmentStride) / 16 % tiles == tile;
  }

  WARPGEMM_DEVICE void add(arch::SharedAddress stage) {
    const int lane = arch::lane_id();
#pragma unroll
    for (int fragment = 0; fragment < Fragments; ++fragment) {
      if (!owns_[fragment]) continue;
      // Four 8x8 matrices: down, then along K.
      const int offset = Layout::offset(row_ + fragment * FragmentStride + lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8);
      float sums[2] = {};
#pragma unroll
      for (int k = 0; k < Layout::kTileK; k += 16) {
        std::uint32_t pairs[4];
        arch::load_matrices<true>(pairs, stage + Layout::advance(offset, 0, k));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = ElementTraits<Element>::unpack(pairs[i]);
          sums[i % 2] += pair.x + pair.y;
        }
      }
      values[fragment * 2] += sums[0];
      values[fragment * 2 + 1] += sums[1];
    }
  }

  // `first` is the first fragment's position in the output. A split-K workspace takes the sums in fp32.
  WARPGEMM_DEVICE void store(const Problem& problem, Position first) const {
    const int lane = arch::lane_id();
#pragma unroll
    for (int i = 0; i < 2 * Fragments; ++i) {
      if (!owns_[i / 2]) continue;
      float total = values[i] + __shfl_xor_sync(~0U, values[i], 1);
      total += __shfl_xor_sync(~0U, total, 2);
      const int row = first.row + i / 2 * FragmentStride + i % 2 * 8 + lane / 4;
      if (const Position at{first.batch, row, 0}; lane % 4 == 0 && row < problem.m) {
        const Matrix& to = problem.row_sums;
        to.type == DataType::Float32 ? assign(*to.at<float>(at), total) : assign(*to.at<Element>(at), total);
      }
      __syncwarp();
    }
  }

 private:
  int row_ = 0;
  bool owns_[Fragments] = {};
};

// For a kernel that does not sum rows.
struct NoRowSums {
  WARPGEMM_DEVICE void begin_tile(const Problem& /*problem*/, int /*row*/, int /*column*/, int /*width*/) {}
  WARPGEMM_DEVICE void add(arch::SharedAddress /*stage*/) {}
  WARPGEMM_DEVICE void store(const Problem& /*problem*/, Position /*first*/) const {}
};

}  // namespace warpgemm::warp
