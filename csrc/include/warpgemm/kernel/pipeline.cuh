// The barriers between the roles of a warp-specialised block.
#pragma once

#include "warpgemm/arch/barrier.cuh"

namespace warpgemm::kernel {

// A role's place in a ring of stages: the stage, and the parity of the lap.
template <int Stages>
struct RingCursor {
  int stage = 0, parity = 0;

  WARPGEMM_HOST_DEVICE void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  WARPGEMM_HOST_DEVICE void skip(int steps) {
    const auto reached = static_cast<unsigned>(stage + steps);
    stage = static_cast<int>(reached % Stages);
    parity ^= static_cast<int>(reached / Stages % 2);
  }
};

// A ring of stages that a producer fills by TMA and consumer warps drain. In a cluster, every block's producer writes
// into every block's stage, so a stage is empty only when the consumers of all the blocks have released it.
template <int Stages, int ClusterSize, class Pacing>
class Pipeline {
 public:
  using Cursor = RingCursor<Stages>;
  static constexpr int kBarriers = 2 * Stages;

  WARPGEMM_DEVICE explicit Pipeline(arch::Mbarrier barriers) : full_(barriers), empty_(barriers[Stages]) {}

  // By one warp. `reading_warps` of each block read any one stage.
  WARPGEMM_DEVICE void init(int reading_warps) const {
    static_assert(kBarriers <= kWarpSize);
    const int lane = arch::lane_id();
    if (lane < kBarriers) full_[lane].init(lane < Stages ? 1 : reading_warps * ClusterSize);
    __syncwarp();
  }

  // Producer: waits for a stage to be empty, and returns the barrier on which to count its `bytes`.
  WARPGEMM_DEVICE arch::Mbarrier acquire(Cursor at, int bytes) const {
    wait_empty(at);
    full_[at.stage].arrive_expecting(bytes);
    return full_[at.stage];
  }

  // Producer, after its last load: keeps the block alive until other blocks' consumers have stopped arriving on its
  // barriers.
  WARPGEMM_DEVICE void drain(Cursor at) const {
    if constexpr (ClusterSize > 1) {
      for (int i = 0; i < Stages; ++i, at.advance()) wait_empty(at);
    }
  }

  // Consumer warp: waits for a stage's data.
  WARPGEMM_DEVICE void wait(Cursor at) const { Pacing::wait(full_[at.stage], at.parity); }

  // Consumer warp: has finished reading a stage.
  WARPGEMM_DEVICE void release(int stage) const {
    Pacing::pause();
    const int lane = arch::lane_id();
    if (lane < ClusterSize) ClusterSize > 1 ? empty_[stage].arrive_in_block(lane) : empty_[stage].arrive();
    __syncwarp();
  }

 private:
  // For the previous lap, which a new barrier counts as complete.
  WARPGEMM_DEVICE void wait_empty(Cursor at) const { Pacing::wait(empty_[at.stage], at.parity ^ 1); }

  arch::Mbarrier full_, empty_;
};

// Makes two consumer warpgroups alternate in the main loop. Besides keeping the tensor cores to one at a time, this
// keeps a consumer from waiting on a stage two laps early, when a one-bit parity would look complete.
template <class Pacing>
class Turns {
 public:
  static constexpr int kBarriers = 2;

  // Consumer 0 goes first: its first wait is for the parity that a new barrier counts as complete.
  WARPGEMM_DEVICE Turns(arch::Mbarrier barriers, int consumer)
      : barriers_(barriers), consumer_(consumer), parity_(consumer ^ 1) {}

  // By one thread. Every warp arrives, so that none can be left a phase behind.
  static WARPGEMM_DEVICE void init(arch::Mbarrier barriers) {
    for (int consumer = 0; consumer < kBarriers; ++consumer) barriers[consumer].init(arch::kWarpgroupWarps);
  }

  WARPGEMM_DEVICE void take() {
    Pacing::wait(barriers_[consumer_], parity_);
    parity_ ^= 1;
  }

  WARPGEMM_DEVICE void pass() const {
    Pacing::pause();
    arch::by_one_lane([&] { barriers_[consumer_ ^ 1].arrive(); });
  }

 private:
  arch::Mbarrier barriers_;
  int consumer_, parity_;
};

}  // namespace warpgemm::kernel
