// Adds up the sums of a cluster whose blocks have each taken a share of one tile's K. They meet in shared memory, in an
// order that depends on nothing but the number of blocks, so the same inputs give the same bits.
#pragma once

#include "warpgemm/arch/barrier.cuh"

namespace warpgemm::kernel {

// A warp's side of it. One block's warp `finishes` these rows; the same warp of every other block leaves it its sums.
class ClusterSum {
  template <class Sum>
  struct alignas(16) Quad {
    Sum values[4];
  };

 public:
  template <int Values>
  static constexpr int kWarpBytes = Values * 4 * kWarpSize;

  // `buffer` has kWarpBytes for all that the warp's lanes hold.
  WARPGEMM_DEVICE explicit ClusterSum(char* buffer) : next_(buffer + arch::lane_id() * 16) {}

  // Successive calls fill the buffer; a ClusterSum that takes must make the same ones.
  template <class Sum, int Count>
  WARPGEMM_DEVICE void leave(const Sum (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i += 4, next_ += kWarpBytes<4>) {
      *reinterpret_cast<Quad<Sum>*>(next_) = {{values[i], values[i + 1], values[i + 2], values[i + 3]}};
    }
  }

  template <class Sum, int Count>
  WARPGEMM_DEVICE void take(Sum (&values)[Count], int rank) {
    const auto* from = reinterpret_cast<const Quad<Sum>*>(arch::in_block(next_, rank));
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const Quad<Sum> quad = from[i / 4 * kWarpSize];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] += quad.values[j];
    }
    next_ += kWarpBytes<Count>;
  }

 private:
  char* next_;
};

}  // namespace warpgemm::kernel
