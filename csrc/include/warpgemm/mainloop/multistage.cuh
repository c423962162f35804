// The multistage main loop, for SIMT, WMMA, mma.sync and mma.sp. Every warp both copies, several k-tiles ahead, and
// multiplies, with the next k-block's fragments loading while this one's are in use.
#pragma once

#include <type_traits>

#include "warpgemm/mainloop/mainloop.h"
#include "warpgemm/mainloop/thread_loader.cuh"
#include "warpgemm/scheduler/scheduler.h"
#include "warpgemm/warp/row_sums.cuh"

namespace warpgemm::mainloop {

// A Config gives:
//   Tile        a block's M x N; a stage holds 128 bytes of K
//   WarpTile    a warp's M x N
//   kStages     the number of stages in shared memory
//   kMinBlocks  the blocks that should fit an SM, which bounds each thread's registers
//   kGathers    whether operands, which must then be 16-bit, are loaded element by element, with any strides
//   kLoadsWords if it has this member, MN-major operands are loaded in words of 4 bytes, and need only that alignment
// The Policy (warp::SimtPolicy, WmmaPolicy, MmaSyncPolicy, ScaledMmaPolicy or PackedMmaPolicy) names the instruction
// and the element type. For two Accumulators it must interleave its warps along N.
template <class ConfigType, class PolicyType, Major MajorA, Major MajorB, int Accumulators>
class Multistage {
 public:
  using Config = ConfigType;
  using Policy = PolicyType;
  using Element = typename Policy::Element;
  using Tile = typename Config::Tile;

 private:
  using WarpShape = typename Config::WarpTile;
  using LayoutA = typename Policy::template Layout<Tile::kM, MajorA>;
  using LayoutB = std::conditional_t<kIsPacked<Element>, PackedLayout<Tile::kN, LayoutA::kTileK, kPackingOf<Element>>,
                                     typename Policy::template Layout<Tile::kN, MajorB>>;
  using WarpTile = typename Policy::template Tile<WarpShape, LayoutA, LayoutB>;

  static constexpr int kStages = Config::kStages, kStageBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kWarpRows = Tile::kM / WarpShape::kM, kWarpColumns = Tile::kN / WarpShape::kN;
  static constexpr int kTileK = LayoutA::kTileK;
  static constexpr bool kIsPlain = !kIsPacked<Element> && !kIsScaled<Element>;
  static_assert(Accumulators == 1 || kWarpColumns == Policy::Distance::kN, "a warp must hold both accumulators");
  static_assert(kWarpRows % Policy::Distance::kM == 0 && kWarpColumns % Policy::Distance::kN == 0,
                "interleaved warps must fill the gaps that each leaves");
  static_assert(kStages >= 2 && WarpTile::kKBlocks % 2 == 0);

 public:
  static constexpr Major kMajorA = MajorA, kMajorB = MajorB;
  static constexpr int kWarps = kWarpRows * kWarpColumns, kThreads = kWarps * kWarpSize;
  static constexpr int kAccumulators = Accumulators, kStagesBytes = kStages * kStageBytes;
  static constexpr bool kSwapsOperands = kIsPacked<Element>, kLoadsWords = requires { Config::kLoadsWords; };
  static constexpr bool kCanSplitInCluster = false, kCanSplitInWorkspace = Accumulators == 1 && kIsPlain;
  // The loop over segments would cost fp64 a tenth of its speed, and a second launch adds no rounding there.
  static constexpr bool kTakesSecondSegment = kBytesOf<Element> < 8 && kIsPlain;
  static constexpr bool kSumsRows =
      MajorA == Major::MN && MajorB == Major::MN && Tile::kM % (16 * kWarps) == 0 && Tile::kM <= 32 * kWarps;

  using OutputTile = Shape<Tile::kM, Tile::kN / Accumulators, kTileK>;
  using Accumulator = typename WarpTile::Accumulator;
  using RowSums = std::conditional_t<kSumsRows, warp::RowSums<Element, LayoutA, Tile::kM / 16 / kWarps, 16 * kWarps>,
                                     warp::NoRowSums>;

  WARPGEMM_DEVICE Multistage(char* stages, int warp)
      : stages_(stages),
        origin_(WarpTile::origin(warp % kWarpRows, warp / kWarpRows)),
        warp_tile_(origin_.row, origin_.column, arch::lane_id()) {}

  // Of the warp's accumulator in the output.
  WARPGEMM_DEVICE Position warp_origin(Position tile) const { return tile.moved(origin_.row, origin_.column); }

  // Adds the products of `k` to the accumulator, and then those of the same k-tiles of a2 and b2, if there are such.
  WARPGEMM_DEVICE void multiply(Accumulator& acc, RowSums& row_sums, const Problem& problem, OperandOrigins tile,
                                scheduler::KRange k) const {
    // With no K, the operands' addresses and strides may be anything.
    const int segments = k.count > 0 ? (kTakesSecondSegment ? problem.k_segments() : 1) : 0;
#pragma unroll 1
    for (int segment = 0; segment < segments; ++segment) {
      multiply_segment(acc, row_sums, problem, segment, tile, k);
      if (segment + 1 < segments) __syncthreads();  // no warp still reads or fills the stages
    }
  }

 private:
  template <class Layout>
  using AlignedLoader = std::conditional_t<kLoadsWords, WordLoader<Layout, kThreads>, VectorLoader<Layout, kThreads>>;
  template <class Layout>
  using Loader = std::conditional_t<Config::kGathers, UnalignedLoader<Layout, kThreads>, AlignedLoader<Layout>>;

  static WARPGEMM_DEVICE ThreadLoader auto loader_of_b(const Problem& problem, int segment, Position first,
                                                       int metadata, int k_extent) {
    if constexpr (Accumulators == 2) {
      using Half = typename Policy::template Layout<Tile::kN / 2, MajorB>;
      return HalvesLoader<Loader<Half>, Half::kBytes>{{problem.b, first, problem.n, k_extent},
                                                      {problem.b2, first, problem.n, k_extent}};
    } else if constexpr (kIsPacked<Element>) {
      return PackedLoader<LayoutB, kThreads>(problem, first, metadata);
    } else {
      return Loader<LayoutB>(segment == 0 ? problem.b : problem.b2, first, problem.n, k_extent);
    }
  }

  // A k-tile's copies go in one burst, since the GPU pauses wherever copies follow reads of shared memory. The burst
  // comes a k-block after the barrier that frees its stage, which keeps it out of the way of the fragments that all
  // warps then wait for. Two stages cannot afford that delay.
  static constexpr bool kRefillsAtOnce = kStages == 2 && !Config::kGathers;
  static constexpr int kKTilesAhead = kRefillsAtOnce ? kStages : kStages - 1;

  // Past the end of K a group of copies is empty, or writes zeros. That keeps the number in flight constant.
  WARPGEMM_DEVICE void multiply_segment(Accumulator& acc, RowSums& row_sums, const Problem& problem, int segment,
                                        OperandOrigins tile, scheduler::KRange k) const {
    const int first_k = k.first * kTileK, k_extent = min(k.count * kTileK, min(problem.k, tile.k_end) - first_k);
    Loader<LayoutA> loader_a(segment == 0 ? problem.a : problem.a2, tile.a.moved(0, first_k), problem.m, k_extent);
    auto loader_b = loader_of_b(problem, segment, tile.b.moved(0, first_k), tile.metadata, k_extent);
    const auto fill = [&](int stage, auto is_whole, bool loads) {
      if (loads) {
        loader_b.template load_next<is_whole.value>(stages_ + stage * kStageBytes + LayoutA::kBytes);
        loader_a.template load_next<is_whole.value>(stages_ + stage * kStageBytes);
      }
      arch::commit_copies();
    };
    typename WarpTile::OperandFragments fragments[2];
    const auto load_fragments = [&](int stage, int k_block) {
      const char* a = stages_ + stage * kStageBytes;
      warp_tile_.load(fragments[k_block % 2], a, a + LayoutA::kBytes, k_block);
    };

#pragma unroll 1
    for (int stage = 0; stage < kKTilesAhead; ++stage) fill(stage, std::false_type{}, true);
    arch::wait_copies<kKTilesAhead - 1>();
    __syncthreads();
    load_fragments(0, 0);

    int reading = 0, filling = kStages - 1;
    const auto multiply_k_tile = [&](auto is_whole, bool loads) {
      constexpr int kLast = WarpTile::kKBlocks - 1;
      row_sums.add(arch::shared_address(stages_ + reading * kStageBytes));
#pragma unroll
      for (int k_block = 0; k_block <= kLast; ++k_block) {
        if (k_block == kLast) {
          // Past this barrier every warp holds the stage's last fragments, so the stage is free to be refilled.
          arch::wait_copies<kStages - 2>();
          __syncthreads();
          filling = reading;
          reading = reading + 1 == kStages ? 0 : reading + 1;
        }
        load_fragments(reading, (k_block + 1) % WarpTile::kKBlocks);  // after the last k-tile, these go unused
        if (k_block == (kRefillsAtOnce ? kLast : 0)) fill(filling, is_whole, loads);
        warp_tile_.multiply(acc, fragments[k_block % 2]);
      }
    };

    // A tile away from the edges needs no bounds checks, until its loads near the end of K.
    const bool is_interior =
        !Config::kGathers && tile.a.row + Tile::kM <= problem.m && tile.b.row + OutputTile::kN <= problem.n;
    const int whole_k_tiles = is_interior ? max(k_extent / kTileK - kKTilesAhead, 0) : 0;
#pragma unroll 1
    for (int left = whole_k_tiles; left > 0; --left) multiply_k_tile(std::true_type{}, true);
#pragma unroll 1
    for (int left = k.count - whole_k_tiles; left > 0; --left) multiply_k_tile(std::false_type{}, left > kKTilesAhead);
    arch::wait_copies<0>();  // nothing may still be writing the block's shared memory when it exits
  }

  char* stages_;
  Position origin_;  // of the warp in the block's tile
  WarpTile warp_tile_;
};

}  // namespace warpgemm::mainloop
