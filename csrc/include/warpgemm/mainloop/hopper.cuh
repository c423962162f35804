// The Hopper main loop, which is warp-specialised. Producer warps fill a pipeline of stages by TMA, and one to
// three consumer warpgroups multiply them with wgmma.
#pragma once

#include <type_traits>

#include "warpgemm/mainloop/block_scaled_loader.cuh"
#include "warpgemm/mainloop/gathering_loader.cuh"
#include "warpgemm/mainloop/mainloop.h"
#include "warpgemm/mainloop/pipeline.cuh"
#include "warpgemm/mainloop/tma_loader.cuh"
#include "warpgemm/mainloop/warp_roles.h"
#include "warpgemm/scheduler/scheduler.h"
#include "warpgemm/warp/packed_wgmma_tile.cuh"
#include "warpgemm/warp/row_sums.cuh"
#include "warpgemm/warp/wgmma_tile.cuh"

namespace warpgemm::mainloop {

template <class Config>
inline constexpr bool kGathersRows = requires { Config::kGathersRows; };

// How the operands lie in a stage, get there, and are multiplied. `Group` is the shape of a consumer's accumulator.
template <class Config, class Group, class Element, Major MajorA, Major MajorB, int Weights>
struct HopperOperands {
  using Tile = typename Config::Tile;
  using LayoutA = OperandLayout<Tile::kM, MajorA, kBytesOf<Element>>;
  using LayoutB = OperandLayout<Tile::kN, MajorB, kBytesOf<Element>>;
  using Loader = std::conditional_t<kGathersRows<Config>,
                                    GatheringStageLoader<LayoutA, LayoutB, Tile::kK, typename Config::Cluster, Weights>,
                                    DenseStageLoader<LayoutA, LayoutB, Tile::kK, typename Config::Cluster, Weights>>;
  using GroupTile = std::conditional_t<kIsFloat8<Element>, warp::Float8WgmmaTile<Group, Element, LayoutA, LayoutB>,
                                       warp::WgmmaTile<Group, Element, LayoutA, LayoutB>>;
  static constexpr int kOverreadBytes = 64 * LayoutA::kLineBytes - Loader::kRepeatBytes;  // by a short tile's wgmma
  static constexpr bool kHasTileForLargestGroup = false;
};

template <class Config, class Group, class Narrow, class Half>
struct HopperOperands<Config, Group, Scaled<Narrow, Half>, Major::K, Major::K, 1>
    : HopperOperands<Config, Group, Narrow, Major::K, Major::K, 1> {};

template <class Config, class Group, class Half>
struct HopperOperands<Config, Group, BlockScaled<Half>, Major::K, Major::K, 1>
    : HopperOperands<Config, Group, Float8E4M3, Major::K, Major::K, 1> {
  using LayoutA = OperandLayout<Config::Tile::kM, Major::K, 1>;
  using LayoutB = OperandLayout<Config::Tile::kN, Major::K, 1>;
  using Loader = BlockScaledStageLoader<LayoutA, LayoutB, Config::Tile::kK, typename Config::Cluster>;
  using GroupTile = warp::Float8WgmmaTile<Group, Float8E4M3, LayoutA, LayoutB, typename Loader::Scales>;
};

template <class Config, class Group, Packing How, class Half>
struct HopperOperands<Config, Group, Packed<How, Half>, Major::K, Major::K, 1> {
  using Tile = typename Config::Tile;
  using LayoutA = OperandLayout<Tile::kM, Major::K>;
  using LayoutB = PackedLayout<Tile::kN, Tile::kK * LayoutA::kTileK, How>;
  using Loader = PackedStageLoader<LayoutA, LayoutB, Tile::kK, typename Config::Cluster>;
  using GroupTile = std::conditional_t<How == Packing::Sparse, warp::SparseWgmmaTile<Group, Half, LayoutA, LayoutB>,
                                       warp::IntegerWgmmaTile<Group, Half, LayoutA, LayoutB>>;
  static constexpr int kOverreadBytes = 0;

  // With few rows of A, unpacking int4 is what takes the time, so the usual group size has a loop of its own.
  static constexpr bool kHasTileForLargestGroup = How == Packing::Int4 && Tile::kM <= 64;
  using TileForLargestGroup = warp::IntegerWgmmaTile<Group, Half, LayoutA, LayoutB, packed::kLargestGroup>;
};

// One producer keeps up with a tile of 128 x 64. More are slower there: its steady pace keeps neighbouring blocks in
// step, so that L2 merges their requests.
template <class Config, class Element, class Tile = typename Config::Tile>
inline constexpr int kProducerWarpsFor =
    kGathersRows<Config> ? arch::kWarpgroupWarps : (Tile::kM * Tile::kN < 128 * 64 || kIsBlockScaled<Element> ? 2 : 1);

// Block scales have a warp of their own: one that also started TMA's loads would take longer than a k-tile's products.
template <class Config, class Element>
inline constexpr int kCopyingWarpsFor =
    kGathersRows<Config> ? arch::kWarpgroupWarps : (kIsBlockScaled<Element> ? 1 : 0);

// A Config gives:
//   Tile             a block's M x N of accumulators, and a stage's K in lines of 128 bytes of A
//   Cluster          blocks along M, which multicast B, or along N, which multicast A
//   kSchedule        how the consumers divide the tiles
//   kStages          the number of stages in the pipeline
//   kGathersRows     if it has this member, A's rows are those that the Problem's groups name
// and, for the kernel's epilogue:
//   kSubtileColumns     the width that it moves at a time
//   kStagingBuffers     how many such subtiles each warp can have on their way to or from global memory
//   kStagedActivations  the activations of its fast form, which moves its operands by TMA
//   kHasDirectIo        whether it also has the slower form, which takes any activation, alignment and type
template <class ConfigType, class ElementType, Major MajorA, Major MajorB, int Accumulators,
          class DelayInjection = arch::NoDelays>
struct Hopper : WarpRoles<ConfigType::kSchedule, Swapped<typename ConfigType::Tile, kIsPacked<ElementType>>,
                          kProducerWarpsFor<ConfigType, ElementType>, kCopyingWarpsFor<ConfigType, ElementType>> {
  using Roles = typename Hopper::WarpRoles;
  using Config = ConfigType;
  using Element = ElementType;
  using Delays = DelayInjection;
  using Tile = typename Config::Tile;
  using Cluster = typename Config::Cluster;
  static constexpr Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr bool kSwapsOperands = kIsPacked<Element>, kHasRuntimeTile = false;
  static constexpr int kAccumulators = Accumulators, kMulticastSize = Cluster::kM * Cluster::kN;
  static_assert(Cluster::kM == 1 || Cluster::kN == 1, "an operand is multicast to the whole cluster");

  using Roles::kGroupRows, Roles::kIsPingPong, Roles::kIsShortOfRegisters;
  using typename Roles::AccShape;

  static constexpr bool kCanSplitInCluster = !kIsPingPong && kMulticastSize == 1 && kGroupRows == 64;
  static constexpr bool kCanSplitInWorkspace =
      kCanSplitInCluster && Accumulators == 1 && !kIsPacked<Element> && !kIsScaled<Element>;
  static constexpr bool kSumsRows = MajorA == Major::MN && MajorB == Major::MN && !kIsShortOfRegisters && Tile::kK == 1;

  using Operands = HopperOperands<Config, Shape<kGroupRows, AccShape::kN>, Element, MajorA, MajorB, Accumulators>;
  using Loader = typename Operands::Loader;
  using GroupTile = typename Operands::GroupTile;
  using Accumulator = typename GroupTile::Accumulator;
  using OutputTile = Shape<Tile::kM, Tile::kN / Accumulators, Loader::kTileK>;
  using RowSums =
      std::conditional_t<kSumsRows, warp::RowSums<Element, typename Operands::LayoutA, Accumulator::kFragments, 64>,
                         warp::NoRowSums>;
  using Stages = Pipeline<(Roles::kCopyingWarps > 0) ? 1 : Roles::kProducerWarps, (kMulticastSize > 1), Delays,
                          /*LanesRead=*/kIsBlockScaled<Element>>;
  static_assert(StageLoader<Loader>);
  static_assert(!(kIsPingPong && GroupTile::kIsSynchronous), "it needs another consumer's products to fill its waits");

  static constexpr int kStagesBytes = Config::kStages * Loader::kBytes, kOverreadBytes = Operands::kOverreadBytes;
  static constexpr int kBarriers = 2 * Config::kStages;

  static WARPGEMM_DEVICE bool multicasts(const Loader& /*loader*/) { return kMulticastSize > 1; }

  // Its part of the block's shared memory.
  struct Storage {
    arch::SharedAddress stages;
    arch::Mbarrier barriers;

    WARPGEMM_DEVICE Stages pipeline(const Loader& /*loader*/) const {
      return {barriers, Config::kStages, kMulticastSize};
    }
  };

  // Runs in each producer warp.
  class Producer {
   public:
    WARPGEMM_DEVICE Producer(const Loader& loader, Storage storage, int index)
        : loader_(loader), storage_(storage), index_(index) {}

    WARPGEMM_DEVICE void load(OperandOrigins tile, scheduler::KRange k, int rank) {
      const Stages pipeline = storage_.pipeline(loader_);
      const auto each_k_tile = [&](auto fill) {
#pragma unroll 1
        for (int i = 0; i < k.count; ++i, pipeline.advance(state_)) fill(k.first + i);
      };
      const auto stage = [&] { return storage_.stages + state_.stage * Loader::kBytes; };
      const auto by_tma = [&](int k_tile) {
        pipeline.fill(index_, state_, loader_.arriving_bytes(tile),
                      [&](arch::Mbarrier full) { loader_.load(stage(), tile, k_tile, rank, full); });
      };
      if constexpr (Roles::kCopyingWarps == 0) {
        each_k_tile(by_tma);
      } else if (index_ < Roles::kProducerWarps - Roles::kCopyingWarps) {
        each_k_tile(by_tma);
      } else {
        const auto sources = loader_.sources_of(tile);
        each_k_tile([&](int k_tile) {
          if (Roles::kCopyingWarps == Roles::kProducerWarps && index_ == 0) by_tma(k_tile);
          pipeline.fill_by_copies(state_, [&] { loader_.copy(stage(), k_tile, sources); });
        });
      }
    }

    WARPGEMM_DEVICE void drain() const {
      if constexpr (Roles::kCopyingWarps > 0) arch::commit_copies(), arch::wait_copies<0>();
      storage_.pipeline(loader_).drain(index_, state_);
    }

   private:
    const Loader& loader_;
    Storage storage_;
    int index_;
    PipelineState state_;
  };

  // Runs in a whole warpgroup.
  class Consumer {
   public:
    WARPGEMM_DEVICE Consumer(const Loader& loader, const Problem& problem, Storage storage, int index)
        : loader_(loader),
          problem_(problem),
          storage_(storage),
          first_row_(kIsPingPong ? 0 : index * kGroupRows),
          group_tile_(first_row_, problem.group),
          turns_(index) {
      if (kIsPingPong) turns_.begin();
    }

    // In the block's tile.
    WARPGEMM_DEVICE int first_row() const { return first_row_; }

    // Passes over the stages of a tile that the other ping-pong consumer multiplies.
    WARPGEMM_DEVICE void skip(scheduler::KRange k) { state_.skip(k.count, Config::kStages); }

    // Releases the stages of a tile in which it has no rows, and so leaves the tensor cores to the other consumers.
    WARPGEMM_DEVICE void stand_by(scheduler::KRange k) {
      const Stages pipeline = storage_.pipeline(loader_);
#pragma unroll 1
      for (int i = 0; i < k.count; ++i, pipeline.advance(state_)) {
        pipeline.wait(state_);
        pipeline.release(state_.stage);
      }
    }

    // Calls `prepare_epilogue` once, while there is something else to wait for: the other consumer's turn, the first
    // stage of a kernel that is meant for one wave, or else this tile's first products.
    WARPGEMM_DEVICE void multiply(Accumulator& acc, RowSums& row_sums, int k_tiles, auto prepare_epilogue) {
      constexpr bool kPreparesFirst = kIsPingPong || kCanSplitInCluster;
      const auto run = [&](const auto& tile) {
        run_k_tiles(tile, acc, row_sums, k_tiles, [&] {
          if (!kPreparesFirst) prepare_epilogue();
        });
      };
      if (kPreparesFirst || k_tiles == 0) prepare_epilogue();
      if (kIsPingPong) turns_.wait_for_turn();
      if (k_tiles == 0) {
        acc = {};
        if (kIsPingPong) turns_.end_turn();
      } else if constexpr (Operands::kHasTileForLargestGroup) {
        problem_.group == packed::kLargestGroup
            ? run(typename Operands::TileForLargestGroup(first_row_, problem_.group))
            : run(group_tile_);
      } else {
        run(group_tile_);
      }
    }

   private:
    template <class AnyTile>
    WARPGEMM_DEVICE void run_k_tiles(const AnyTile& tile, Accumulator& acc, RowSums& row_sums, int k_tiles,
                                     auto after_first) {
      const Stages pipeline = storage_.pipeline(loader_);
      // Starts the products of one k-tile, and returns the stage that they read.
      const auto start_k_tile = [&](bool accumulate) {
        const int stage = arch::uniform(state_.stage);
        pipeline.wait(state_);
        if constexpr (kGathersRows<Config>) arch::fence_for_tma();  // wgmma reads as TMA does, unlike cp.async
        tile.template start<Tile::kK>(acc, storage_.stages + stage * Loader::kBytes, accumulate);
        pipeline.advance(state_);
        return stage;
      };
      if constexpr (AnyTile::kIsSynchronous) {
        pipeline.release(start_k_tile(false));
        after_first();
#pragma unroll 1
        for (int i = 1; i < k_tiles; ++i) pipeline.release(start_k_tile(true));
      } else {
        // One k-tile's products always run while the previous one's stage is released.
        int reading = start_k_tile(false);
        after_first();
        row_sums.add(storage_.stages + reading * Loader::kBytes);
        // Counting down keeps the bound out of the loop, where ptxas would load it again between two wgmma
        // instructions.
#pragma unroll 1
        for (int left = k_tiles - 1; left > 0; --left) {
          const int next = start_k_tile(true);
          tile.wait_previous();
          pipeline.release(reading);
          reading = next;
          row_sums.add(storage_.stages + reading * Loader::kBytes);
        }
        if (kIsPingPong) turns_.end_turn();
        warp::wait_for_accumulator(acc);
        pipeline.release(reading);
      }
    }

    const Loader& loader_;
    const Problem& problem_;
    Storage storage_;
    int first_row_;
    GroupTile group_tile_;
    PingPongBarrier<Delays> turns_;
    typename Stages::State state_;
  };
};

}  // namespace warpgemm::mainloop
