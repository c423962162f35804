// The Hopper main loop for any number of rows. It swaps the operands: B's rows are wgmma's 64, and A's rows, the
// tokens, run along wgmma's N, which can be any multiple of 8. So the rows divide into equal tiles that fill the GPU's
// waves, with next to no padding.
//
// The height of the tile, the depth of the pipeline and the shape of the cluster are chosen at launch. Only the short K
// loop is compiled for each height. They all share one accumulator and one epilogue, which is most of a kernel's code.
#pragma once

#include "warpgemm/core/dispatch.h"
#include "warpgemm/mainloop/mainloop.h"
#include "warpgemm/mainloop/pipeline.cuh"
#include "warpgemm/mainloop/swapped_loader.cuh"
#include "warpgemm/mainloop/warp_roles.h"
#include "warpgemm/scheduler/scheduler.h"
#include "warpgemm/warp/row_sums.cuh"
#include "warpgemm/warp/wgmma_tile.cuh"

namespace warpgemm::mainloop {

// A Config is as for mainloop/hopper.cuh, without Cluster and kStages. Its Tile is the tallest one, and it also gives:
//   kFewestRows     the rows of the shortest tile
//   kPipelineBytes  the shared memory for the stages
template <class ConfigType, class ElementType, Major MajorA, Major MajorB, int Accumulators,
          class DelayInjection = arch::NoDelays>
struct HopperSwapped
    : WarpRoles<ConfigType::kSchedule, Swapped<typename ConfigType::Tile, true>, MajorA == Major::K ? 2 : 4> {
  using Roles = typename HopperSwapped::WarpRoles;
  using Roles::kGroupRows, Roles::kIsPingPong;
  using Config = ConfigType;
  using Element = ElementType;
  using Delays = DelayInjection;
  using Tile = typename Config::Tile;
  static_assert(kBytesOf<Element> == 2 && kGroupRows % (64 * Accumulators) == 0);

  static constexpr Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr bool kSwapsOperands = true, kHasRuntimeTile = true;
  static constexpr bool kCanSplitInCluster = false, kCanSplitInWorkspace = false, kSumsRows = false;
  static constexpr int kAccumulators = Accumulators;

  // An MN-major tile is a whole number of panels, the narrower of which has 32 rows.
  static constexpr int kRowStep = MajorA == Major::K ? 8 : 32;
  static constexpr int kFewestRows = round_up(Config::kFewestRows, kRowStep),
                       kMostRows = Tile::kM / kRowStep * kRowStep;

  using Loader = SwappedStageLoader<MajorA, MajorB, Tile::kN / 64, Accumulators>;
  using Accumulator = warp::Accumulator<float, kGroupRows / 64, round_up(kMostRows, Config::kSubtileColumns), 64>;
  using OutputTile = Shape<kMostRows, Tile::kN / Accumulators, Loader::kTileK>;
  using RowSums = warp::NoRowSums;
  using Stages = Pipeline<Roles::kProducerWarps, /*MayMulticast=*/true, Delays>;

  static constexpr int kStagesBytes = Config::kPipelineBytes, kOverreadBytes = 0,
                       kBarriers = 2 * RuntimeTile::kMostStages;

  static bool accepts(RuntimeTile tile) { return tile.is_among(kFewestRows, kMostRows, kRowStep); }

  static WARPGEMM_DEVICE bool multicasts(const Loader& loader) { return loader.shape.cluster_size() > 1; }

  // Its part of the block's shared memory.
  struct Storage {
    arch::SharedAddress stages;
    arch::Mbarrier barriers;

    WARPGEMM_DEVICE Stages pipeline(const Loader& loader) const {
      return {barriers, loader.stages, loader.shape.cluster_size()};
    }
  };

  // Runs in each producer warp.
  class Producer {
   public:
    WARPGEMM_DEVICE Producer(const Loader& loader, Storage storage, int index)
        : loader_(loader), storage_(storage), index_(index) {}

    // A short tile's k-tile lasts only 200 cycles, so as much as possible is computed before the loop.
    WARPGEMM_DEVICE void load(OperandOrigins tile, scheduler::KRange k, int rank) {
      const Stages pipeline = storage_.pipeline(loader_);
      loader_.each_segment(tile, k, rank, [&](auto boxes, int k_tiles) {
#pragma unroll 1
        for (; k_tiles > 0; --k_tiles, boxes.advance(), pipeline.advance(state_)) {
          const arch::SharedAddress stage = storage_.stages + state_.stage * loader_.bytes();
          pipeline.fill(index_, state_, boxes.bytes, [&](arch::Mbarrier full) { boxes.load(stage, full); });
        }
      });
    }

    WARPGEMM_DEVICE void drain() const { storage_.pipeline(loader_).drain(index_, state_); }

   private:
    const Loader& loader_;
    Storage storage_;
    int index_;
    PipelineState state_;
  };

  // Runs in a whole warpgroup.
  class Consumer {
   public:
    WARPGEMM_DEVICE Consumer(const Loader& loader, const Problem& /*problem*/, Storage storage, int index)
        : loader_(loader), storage_(storage), first_row_(kIsPingPong ? 0 : index * kGroupRows), turns_(index) {
      if (kIsPingPong) turns_.begin();
    }

    // In the transposed output tile. With two accumulators, each of a consumer's two fragments is one of them.
    WARPGEMM_DEVICE int first_row() const { return first_row_ / Accumulators; }

    // Passes over the stages of a tile that the other ping-pong consumer multiplies.
    WARPGEMM_DEVICE void skip(scheduler::KRange k) { state_.skip(k.count, loader_.stages); }

    WARPGEMM_DEVICE void multiply(Accumulator& acc, RowSums& /*row_sums*/, int k_tiles, auto prepare_epilogue) {
      prepare_epilogue();
      // Left undefined, a short tile's unused columns would stay live from one tile to the next, and spill.
      acc = {};
      for (auto& fragment : acc.fragments) arch::pin_registers(fragment.values);
      if (kIsPingPong) turns_.wait_for_turn();
      if (k_tiles == 0) {
        if (kIsPingPong) turns_.end_turn();
        return;
      }
      with_constant<kMostRows / kRowStep + 1, kFewestRows / kRowStep>(
          loader_.shape.rows / kRowStep, [&](auto steps) { run_k_tiles<steps.value * kRowStep>(acc, k_tiles); });
      warp::wait_for_accumulator(acc);
    }

   private:
    // One k-tile's products always run while the previous one's stage is released.
    template <int Rows>
    WARPGEMM_DEVICE void run_k_tiles(Accumulator& acc, int k_tiles) {
      using LayoutA = OperandLayout<Rows, MajorA>;
      const warp::WgmmaTile<Shape<kGroupRows, Rows>, Element, OperandLayout<Tile::kN, MajorB>, LayoutA> tile(first_row_,
                                                                                                             0);
      const Stages pipeline = storage_.pipeline(loader_);
      int reading = 0;
      bool has_read = false;
#pragma unroll 1
      do {
        const int stage = arch::uniform(state_.stage);
        pipeline.wait(state_);
        tile.template start<1>(acc, storage_.stages + stage * loader_.bytes(), /*accumulate=*/true);
        pipeline.advance(state_);
        tile.wait_previous();
        pipeline.release(reading, has_read);
        reading = stage;
        has_read = true;
      } while (--k_tiles > 0);
      if (kIsPingPong) turns_.end_turn();
      arch::wgmma_wait<0>();
      pipeline.release(reading);
    }

    const Loader& loader_;
    Storage storage_;
    int first_row_;
    PingPongBarrier<Delays> turns_;
    PipelineState state_;
  };
};

}  // namespace warpgemm::mainloop
