// The barriers between the roles of a warp-specialised block.
#pragma once

#include "warpgemm/arch/barrier.cuh"

namespace warpgemm::mainloop {

// A role's position in the circular pipeline: the stage, and the parity of its barrier's phase.
template <int Stages>
struct PipelineState {
  int stage = 0, parity = 0;

  WARPGEMM_HOST_DEVICE void advance() {
    if (++stage == Stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  WARPGEMM_HOST_DEVICE void skip(int k_tiles) {
    const auto reached = static_cast<unsigned>(stage + k_tiles);
    stage = static_cast<int>(reached % Stages);
    parity ^= static_cast<int>(reached / Stages % 2);
  }
};

// The stages that a producer fills by TMA and consumer warps drain. In a cluster, every block's producer writes
// into every block's stage, so a stage is empty only when the consumers of all the blocks have released it.
template <int Stages, int ClusterSize, class Delays>
class Pipeline {
 public:
  using State = PipelineState<Stages>;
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
  WARPGEMM_DEVICE arch::Mbarrier acquire(State at, int bytes) const {
    wait_empty(at);
    full_[at.stage].arrive_expecting(bytes);
    return full_[at.stage];
  }

  // Producer, after its last load: keeps the block alive until other blocks' consumers have stopped arriving on its
  // barriers.
  WARPGEMM_DEVICE void drain(State at) const {
    if constexpr (ClusterSize > 1) {
      for (int i = 0; i < Stages; ++i, at.advance()) wait_empty(at);
    }
  }

  // Consumer warp: waits for a stage's data.
  WARPGEMM_DEVICE void wait(State at) const { Delays::wait(full_[at.stage], at.parity); }

  // Consumer warp: has finished reading a stage.
  WARPGEMM_DEVICE void release(int stage) const {
    Delays::pause();
    const int lane = arch::lane_id();
    if (lane < ClusterSize) ClusterSize > 1 ? empty_[stage].arrive_in_block(lane) : empty_[stage].arrive();
    __syncwarp();
  }

 private:
  // Waits for the previous phase, which a new barrier counts as complete.
  WARPGEMM_DEVICE void wait_empty(State at) const { Delays::wait(empty_[at.stage], at.parity ^ 1); }

  arch::Mbarrier full_, empty_;
};

// Makes two consumer warpgroups alternate in the main loop. Besides giving the tensor cores to one at a time, this
// keeps a consumer from waiting on a stage two phases early, when a one-bit parity would look complete.
template <class Delays>
class PingPongBarrier {
 public:
  WARPGEMM_DEVICE explicit PingPongBarrier(int consumer) : consumer_(consumer) {}

  // Both call this first. It gives consumer 0 the first turn.
  WARPGEMM_DEVICE void begin() const {
    if (consumer_ == 1) end_turn();
  }

  WARPGEMM_DEVICE void wait_for_turn() const {
    Delays::pause();
    arch::sync_threads<2 * arch::kWarpgroupSize>(kFirstId + consumer_);
  }

  WARPGEMM_DEVICE void end_turn() const {
    Delays::pause();
    arch::arrive_threads<2 * arch::kWarpgroupSize>(kFirstId + (consumer_ ^ 1));
  }

 private:
  static constexpr int kFirstId = 14;  // the last two named barriers, one for each consumer

  int consumer_;
};

}  // namespace warpgemm::mainloop
