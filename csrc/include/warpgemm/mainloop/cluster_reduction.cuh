// Cluster split-K: adds up the accumulators of blocks that have each multiplied a part of one tile's K. They meet in
// distributed shared memory, in an order that depends on nothing but the number of blocks, so the same inputs give the
// same bits.
#pragma once

#include "warpgemm/arch/copy.cuh"

namespace warpgemm::mainloop {

// One warp's part. In one block, the warp runs the epilogue for its rows; in every other block, it publishes its
// values.
class ClusterReduction {
  template <class Acc>
  struct alignas(16) Four {
    Acc values[4];
  };

 public:
  template <int Values>
  static constexpr int kWarpBytes = Values * 4 * kWarpSize;

  // `buffer` has kWarpBytes for all that the warp's lanes hold.
  WARPGEMM_DEVICE explicit ClusterReduction(char* buffer) : next_(buffer + arch::lane_id() * 16) {}

  // Successive calls fill the buffer; the calls of `add` must match them.
  template <class Acc, int Count>
  WARPGEMM_DEVICE void publish(const Acc (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i += 4, next_ += kWarpBytes<4>) {
      *reinterpret_cast<Four<Acc>*>(next_) = {{values[i], values[i + 1], values[i + 2], values[i + 3]}};
    }
  }

  template <class Acc, int Count>
  WARPGEMM_DEVICE void add(Acc (&values)[Count], int rank) {
    const arch::SharedAddress from = arch::in_block(arch::shared_address(next_), rank);
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const uint4 words = arch::load_from_cluster(from + i / 4 * kWarpBytes<4>);
      const auto& four = reinterpret_cast<const Four<Acc>&>(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] += four.values[j];
    }
    next_ += kWarpBytes<Count>;
  }

 private:
  char* next_;
};

}  // namespace warpgemm::mainloop
