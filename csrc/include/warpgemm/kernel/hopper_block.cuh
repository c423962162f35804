// What a Hopper block is made of: its warps and their registers, the types of its parts, and its shared memory.
#pragma once

#include <algorithm>
#include <type_traits>

#include "warpgemm/arch/tags.h"
#include "warpgemm/epilogue/direct_io.cuh"
#include "warpgemm/epilogue/staged_io.cuh"
#include "warpgemm/epilogue/walk.h"
#include "warpgemm/kernel/cluster_sum.cuh"
#include "warpgemm/kernel/pipeline.cuh"
#include "warpgemm/kernel/scheduler.h"
#include "warpgemm/kernel/tma_loader.cuh"
#include "warpgemm/warp/row_sums.cuh"
#include "warpgemm/warp/wgmma_tile.cuh"

namespace warpgemm::kernel {

// A Config gives:
//   Tile             a block's M x N of sums, and a stage's K in units of 128 bytes
//   Cluster          blocks along M, which share B, or along N, which share A
//   kSchedule        how the consumers divide the tiles
//   kStages          the length of the ring
//   kPieceColumns    the width that the epilogue moves at a time, 32 or 64
//   kStagingBuffers  how many such pieces each warp can have on their way to or from global memory
template <class Config, class Element, Major MajorA, Major MajorB, Fusion Kind, class Pacing>
struct HopperBlock {
  using Tile = typename Config::Tile;
  using Cluster = typename Config::Cluster;
  static constexpr bool kTakeTurns = Config::kSchedule == Schedule::TakeTurns;
  static constexpr int kSharers = Cluster::kM * Cluster::kN, kOutputColumns = Tile::kN / kSumsPerOutput<Kind>;
  static_assert(Cluster::kM == 1 || Cluster::kN == 1, "a shared tile is multicast to the whole cluster");

  // wgmma multiplies 64 rows. In a shorter tile it reads on into B's, and the warps that receive those sums ignore
  // them: the tensor cores have time to spare there, and the ring holds that much more of the weight.
  static constexpr int kConsumers = kTakeTurns ? 2 : ceil_div(Tile::kM, 64);
  static constexpr int kGroupRows = kTakeTurns ? Tile::kM : 64;
  static constexpr int kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kFinishingWarps = kTakeTurns ? kConsumerWarps : Tile::kM / 16;

  // A lone consumer needs no more registers than it starts with, so its producer is one warp, and the next kernel's
  // block can share the SM if shared memory allows. Else the producer is a warpgroup, which gives up most of its share.
  static constexpr bool kMovesRegisters = kConsumers > 1;
  static constexpr int kThreads = (kConsumerWarps + (kMovesRegisters ? arch::kWarpgroupWarps : 1)) * kWarpSize;
  static constexpr int kMinBlocks = kMovesRegisters ? 1 : 2;
  static constexpr int kThreadSums = kGroupRows * Tile::kN / arch::kWarpgroupSize;
  static constexpr bool kIsCrowded = kThreadSums > 160;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : (kIsCrowded ? 24 : 40);
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : (kIsCrowded ? 240 : 232);

  // A cluster that shares no operand can divide a tile's K instead.
  static constexpr bool kCanSplit = !kTakeTurns && kSharers == 1;
  static constexpr bool kCanStage = kBytesOf<Element> == 2;
  static constexpr bool kSumsRows = MajorA == Major::MN && MajorB == Major::MN && !kIsCrowded && Tile::kK == 1;

  using LayoutA = OperandLayout<Tile::kM, MajorA, kBytesOf<Element>>;
  using LayoutB = OperandLayout<Tile::kN, MajorB, kBytesOf<Element>>;
  using Loader = StageLoader<LayoutA, LayoutB, Tile::kK, Cluster, Kind>;
  using Ring = Pipeline<Config::kStages, kSharers, Pacing>;
  using GroupTile = warp::WgmmaTile<Shape<kGroupRows, Tile::kN>, Element, LayoutA, LayoutB>;
  using Accumulator = typename GroupTile::Accumulator;
  using RowSums =
      std::conditional_t<kSumsRows, warp::RowSums<Element, LayoutA, Accumulator::kStrips, 64>, warp::NoRowSums>;
  using Walk = epilogue::StripWalk<Accumulator, Config::kPieceColumns, kSumsPerOutput<Kind>>;
  using DirectWalk = epilogue::StripWalk<Accumulator, 32 / kSumsPerOutput<Kind>, kSumsPerOutput<Kind>>;
  using Io = epilogue::StagedIo<Element, Walk, Kind, Config::kStagingBuffers, !kTakeTurns, Pacing>;
  using Order = TileOrder<Shape<Tile::kM * Cluster::kM, kOutputColumns * Cluster::kN>>;

  // Shared memory, in this order; the swizzled parts come first, for their alignment.
  static constexpr int kStagingOffset = Config::kStages * Loader::kBytes;
  static constexpr int kBiasOffset = kStagingOffset + (kCanStage ? kFinishingWarps * Io::kWarpBytes : 0);
  static constexpr int kRingOffset = kBiasOffset + kConsumers * Io::kBiasBytes;
  static constexpr int kTurnsOffset = kRingOffset + Ring::kBarriers * arch::Mbarrier::kBytes;
  static constexpr int kLoadedOffset = kTurnsOffset + Turns<Pacing>::kBarriers * arch::Mbarrier::kBytes;
  static constexpr int kLoadedBarriers = kFinishingWarps * Io::kWarpBarriers;
  static constexpr int kSharedBytes = kLoadedOffset + kLoadedBarriers * arch::Mbarrier::kBytes;
  static_assert(kSharedBytes <= arch::Sm90::kSharedBytes, "more shared memory than a Hopper block can have");
  static_assert(kStagingOffset - Loader::kRepeatBytes + 64 * LayoutA::kLineBytes <= kRingOffset,
                "a short tile's wgmma must stay inside the block's data");

  // A split tile is its block's only one, so its sums meet where the stages were. Four values are the row sums.
  static constexpr int kPartialBytes = ClusterSum::kWarpBytes<kThreadSums + 4>;
  static_assert(!kCanSplit || kFinishingWarps * kPartialBytes <= kStagingOffset);
};

}  // namespace warpgemm::kernel
