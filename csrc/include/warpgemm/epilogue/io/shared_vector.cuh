// A value for each row, or each column, of a warpgroup's accumulator, such as a bias or a scale. It is fetched while
// the main loop runs, and waits in shared memory as fp32.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/matrix.h"

namespace warpgemm::epilogue {

template <class Iterator, bool ByRow>
inline constexpr int kVectorLength = ByRow ? Iterator::kRows : Iterator::kColumns;

template <class Stored, class Iterator, bool ByRow>
class SharedVector {
  using Fragment = typename Iterator::Fragment;
  static constexpr int kLength = kVectorLength<Iterator, ByRow>, kEach = ceil_div(kLength, arch::kWarpgroupSize);

 public:
  WARPGEMM_DEVICE explicit SharedVector(float* values) : values_(values) {}

  // The whole warpgroup calls `fetch` and then `publish`, so that several vectors' loads can be in flight together.
  // Elements past the edge repeat the last one; their results are never stored.
  WARPGEMM_DEVICE void fetch(const Matrix& from, const Extent& output, Position warp_origin) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      fetched_[i] = *from.at<Stored>(
          ByRow ? Position{warp_origin.batch, min(warp_origin.row - warp_row() + own(i), output.rows - 1), 0}
                : Position{warp_origin.batch, 0, min(warp_origin.column + own(i), output.columns - 1)});
    }
  }

  WARPGEMM_DEVICE void publish() const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (own(i) < kLength) values_[own(i)] = widen(fetched_[i]);
    }
  }

  // Calls `use(index of a value in the fragment, the vector's element for it)` for one subtile.
  WARPGEMM_DEVICE void read(int index, auto use) const {
    const Position at = Iterator::position({0, warp_row(), 0}, index);
    const int lane = arch::lane_id();
    const float* first = values_ + (ByRow ? at.row + Fragment::row(lane, 0) : at.column + Fragment::column(lane, 0));
#pragma unroll
    for (int i = 0; i < Fragment::kValues; i += 2) {
      const float2 pair = ByRow ? float2{first[Fragment::row(0, i)], first[Fragment::row(0, i)]}
                                : *reinterpret_cast<const float2*>(first + Fragment::column(0, i));
      use(i, pair.x);
      use(i + 1, pair.y);
    }
  }

 private:
  static WARPGEMM_DEVICE int warp_row() { return arch::warp_in_group() * Fragment::kRows; }
  static WARPGEMM_DEVICE int own(int i) {
    return i * arch::kWarpgroupSize + static_cast<int>(threadIdx.x % arch::kWarpgroupSize);
  }

  float* values_;
  Stored fetched_[kEach] = {};  // left undefined, they would stay live across the whole kernel
};

}  // namespace warpgemm::epilogue
