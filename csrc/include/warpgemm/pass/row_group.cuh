// The threads that share a row, in a kernel that holds its rows in registers.
#pragma once

#include <bit>

#include "warpgemm/arch/barrier.cuh"
#include "warpgemm/arch/control.cuh"

namespace warpgemm::pass {

// Rounds `needed` threads up to a power of two within a warp, as shuffles need, or else to whole warps.
inline int row_group_size(int needed) {
  return needed <= kWarpSize ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)))
                             : round_up(needed, kWarpSize);
}

// Gives each of `lanes` adjacent lanes their sum. The whole warp must call it.
WARPGEMM_DEVICE float sum_over_lanes(float value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// A block is cut into groups of `size` threads. Any threads that are left over have no row.
template <int Threads>
class RowGroup {
  static constexpr int kWarps = Threads / kWarpSize;

 public:
  static constexpr int kSharedBytes = 2 * kWarps * sizeof(float2);

  WARPGEMM_DEVICE RowGroup(int size, char* shared)
      : size_(size), index_(static_cast<int>(threadIdx.x) / size), warp_sums_(reinterpret_cast<float2*>(shared)) {}

  WARPGEMM_DEVICE int size() const { return size_; }
  WARPGEMM_DEVICE int count() const { return Threads / size_; }
  WARPGEMM_DEVICE int index() const { return index_; }
  WARPGEMM_DEVICE int thread() const { return static_cast<int>(threadIdx.x) - index_ * size_; }
  WARPGEMM_DEVICE bool is_whole() const { return (index_ + 1) * size_ <= Threads; }

  // Two sums over the group, in an order that depends only on its size. The whole group must call it. Groups do not
  // wait for each other, so that some load while others compute.
  WARPGEMM_DEVICE float2 sum(float first, float second) {
    return over_warps(float2{sum_over_lanes(first, size_), sum_over_lanes(second, size_)},
                      [](float2 total, float2 more) { return float2{total.x + more.x, total.y + more.y}; });
  }

  // Combines what each of the group's warps has, beginning with zero. The whole group must call it.
  template <class Value>
  WARPGEMM_DEVICE Value over_warps(Value own, auto combine) {
    static_assert(sizeof(Value) <= sizeof(float2));
    if (size_ <= kWarpSize) return own;
    // Calls alternate between two tables, so a warp that runs ahead cannot overwrite what another still reads.
    table_ ^= kWarps;
    const auto of_warp = [&](int warp) -> Value& { return reinterpret_cast<Value&>(warp_sums_[table_ + warp]); };
    if (arch::lane_id() == 0) of_warp(threadIdx.x / kWarpSize) = own;
    // Warps that are left over meet too: racecheck loses track of the block's barriers if some warps pass fewer.
    arch::sync_threads(1 + index_, min(size_, Threads - index_ * size_));
    if (!is_whole()) return own;
    Value total{};
    const int warps = size_ / kWarpSize;
    for (int warp = index_ * warps; warp < (index_ + 1) * warps; ++warp) total = combine(total, of_warp(warp));
    return total;
  }

 private:
  int size_, index_, table_ = 0;
  float2* warp_sums_;
};

}  // namespace warpgemm::pass
