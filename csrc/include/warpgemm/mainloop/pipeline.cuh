// The barriers between the roles of a warp-specialised block.
#pragma once

#include "warpgemm/arch/barrier.cuh"

namespace warpgemm::mainloop {

// A role's position in the circular pipeline: the stage, and the parity of its barrier's phase.
struct PipelineState {
  int stage = 0, parity = 0;

  WARPGEMM_HOST_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  WARPGEMM_HOST_DEVICE void skip(int k_tiles, unsigned stages) {
    const auto reached = static_cast<unsigned>(stage + k_tiles);
    stage = static_cast<int>(reached % stages);
    parity ^= static_cast<int>(reached / stages % 2);
  }
};

// The stages that producer warps fill by TMA and consumer warps drain. In a cluster, every block's producers write
// into every block's stage, so a stage is empty only when the consumers of all the blocks have released it.
//
// One warp takes 250 to 500 cycles to start a stage's loads, which is longer than a small tile takes to multiply it. So
// the stages are dealt out among the `Producers` warps. Dealing out k-tiles instead would let a warp miss a phase.
//
// With `MayMulticast`, `cluster_size` must be that of the launch. Otherwise it is 1, even in a cluster that splits K.
// `LanesRead` says that the consumers' lanes read a part of each stage themselves, and not only through wgmma.
template <int Producers, bool MayMulticast, class Delays, bool LanesRead = false>
class Pipeline {
 public:
  using State = PipelineState;

  // It takes two barriers for each stage.
  WARPGEMM_DEVICE Pipeline(arch::Mbarrier barriers, int stages, int cluster_size)
      : full_(barriers), empty_(barriers[stages]), stages_(stages), cluster_size_(cluster_size) {}

  // Producer warp: initialises its own stages, each of which `reading_warps` of each block read. One lane does it all,
  // since the instruction is uniform: a barrier for each lane compiles to a loop of 60 cycles a barrier.
  WARPGEMM_DEVICE void init(int producer, int reading_warps, int filling_arrivals = 1) const {
    arch::by_one_lane([&] {
      for (int stage = Producers > 1 ? producer : 0; stage < stages_; stage += Producers) {
        full_[stage].init(filling_arrivals);
        empty_[stage].init(reading_warps * (cluster_size_ + (LanesRead ? kWarpSize : 0)));
      }
    });
  }

  WARPGEMM_DEVICE void advance(State& at) const { at.advance(stages_); }

  // Producer warp: if the stage is its own, waits for it to be empty. One lane then calls `load` with the barrier that
  // counts its `bytes`. The whole warp runs the loop around this, so that its addresses stay in the uniform registers
  // that TMA takes.
  WARPGEMM_DEVICE void fill(int producer, State at, int bytes, auto load) const {
    if (!owns(producer, at)) return;
    wait_empty(at);
    Delays::pause();
    arch::by_one_lane([&] {
      full_[at.stage].arrive_expecting(bytes);
      load(full_[at.stage]);
    });
  }

  // Producer warp that fills a part of every stage with cp.async: waits for it to be empty, and all lanes call `copy`.
  // Each lane is one of the stage's filling arrivals.
  WARPGEMM_DEVICE void fill_by_copies(State at, auto copy) const {
    wait_empty(at);
    copy();
    full_[at.stage].arrive_after_copies();
  }

  // Producer warp, after the last load: keeps the block alive until other blocks' consumers have stopped arriving on
  // its barriers.
  WARPGEMM_DEVICE void drain(int producer, State at) const {
    if (cluster_size_ == 1) return;
    for (int i = 0; i < stages_; ++i, advance(at)) {
      if (owns(producer, at)) wait_empty(at);
    }
  }

  // Consumer warp: waits for a stage's data.
  WARPGEMM_DEVICE void wait(State at) const { Delays::wait(full_[at.stage], at.parity); }

  // Consumer warp: has finished reading a stage. It tells each block of the cluster, without a branch: a short tile's
  // k-tile is so short that one would show.
  WARPGEMM_DEVICE void release(int stage, bool is_due = true) const {
    Delays::pause();
    if (LanesRead) empty_[stage].arrive(is_due);  // after __syncwarp one lane would do, but racecheck cannot see that
    const int lane = arch::lane_id();
    const bool arrives = is_due && lane < cluster_size_;
    MayMulticast ? empty_[stage].arrive_in_block(lane & (cluster_size_ - 1), arrives) : empty_[stage].arrive(arrives);
  }

 private:
  static WARPGEMM_DEVICE bool owns(int producer, State at) {
    return Producers == 1 || static_cast<unsigned>(at.stage) % Producers == static_cast<unsigned>(producer);
  }

  // Waits for the previous phase, which a new barrier counts as complete.
  WARPGEMM_DEVICE void wait_empty(State at) const { Delays::wait(empty_[at.stage], at.parity ^ 1); }

  arch::Mbarrier full_, empty_;
  int stages_, cluster_size_;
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
