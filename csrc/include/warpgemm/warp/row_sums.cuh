// Sums rows of the operand A as its stages pass through shared memory. In a weight's gradient, dy^T x, those are the
// bias's gradient, which so needs no pass of its own.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::warp {

// A warp sees `Strips` strips of 16 rows, `StripStride` apart. Every tile along a row of the output reads the same rows
// of A, so they deal the strips out among themselves, and none is held up for long.
template <class Element, class Layout, int Strips, int StripStride>
class RowSums {
  static_assert(Layout::kMajor == Major::MN && Layout::kElementBytes == 2 && Strips <= 2);

 public:
  float values[4] = {};  // this lane's share of two rows of each strip

  // `row` places the first strip in the block's tile, which is number `place` of `tiles` along its row.
  WARPGEMM_DEVICE void begin_tile(const Gemm& gemm, int row, unsigned place, unsigned tiles) {
    row_ = row;
    if (!gemm.row_sums) return;
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) owns_[strip] = (row + strip * StripStride) / 16 % tiles == place;
  }

  WARPGEMM_DEVICE void add(arch::SharedAddress stage) {
    const int lane = arch::lane_id();
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      if (!owns_[strip]) continue;
      // Four 8x8 matrices: down, then along K.
      const int offset = Layout::offset(row_ + strip * StripStride + lane / 8 % 2 * 8, lane / 16 * 8 + lane % 8);
      float step[2] = {};
#pragma unroll
      for (int k = 0; k < Layout::kDepth; k += 16) {
        std::uint32_t pairs[4];
        arch::load_matrices<true>(pairs, stage + Layout::advance(offset, 0, k));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = ElementTraits<Element>::unpack(pairs[i]);
          step[i % 2] += pair.x + pair.y;
        }
      }
      values[strip * 2] += step[0];
      values[strip * 2 + 1] += step[1];
    }
  }

  // `first` is the first strip's place in the output.
  WARPGEMM_DEVICE void store(const Gemm& gemm, Position first) const {
    const int lane = arch::lane_id();
#pragma unroll
    for (int i = 0; i < 2 * Strips; ++i) {
      if (!owns_[i / 2]) continue;
      float total = values[i] + __shfl_xor_sync(~0U, values[i], 1);
      total += __shfl_xor_sync(~0U, total, 2);
      const int row = first.row + i / 2 * StripStride + i % 2 * 8 + lane / 4;
      if (const Position at{first.batch, row, 0}; lane % 4 == 0 && row < gemm.m) {
        gemm.batch_slices_k ? assign(*gemm.row_sums.at<float>(at), total)
                            : assign(*gemm.row_sums.at<Element>(at), total);
      }
      __syncwarp();
    }
  }

 private:
  int row_ = 0;
  bool owns_[Strips] = {};
};

// For a kernel that does not sum rows.
struct NoRowSums {
  WARPGEMM_DEVICE void begin_tile(const Gemm& /*gemm*/, int /*row*/, unsigned /*place*/, unsigned /*tiles*/) {}
  WARPGEMM_DEVICE void add(arch::SharedAddress /*stage*/) {}
  WARPGEMM_DEVICE void store(const Gemm& /*gemm*/, Position /*first*/) const {}
};

}  // namespace warpgemm::warp
