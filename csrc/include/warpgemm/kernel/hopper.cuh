// The Hopper main loop: persistent and warp-specialised. One thread feeds a ring of stages by TMA; two consumer
// warpgroups multiply them with wgmma and finish the tiles.
#pragma once

#include <algorithm>

#include "warpgemm/arch/tags.h"
#include "warpgemm/epilogue/direct_io.cuh"
#include "warpgemm/epilogue/epilogue.cuh"
#include "warpgemm/epilogue/staged_io.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/pipeline.cuh"
#include "warpgemm/kernel/scheduler.h"
#include "warpgemm/kernel/tma_loader.cuh"
#include "warpgemm/warp/wgmma_tile.cuh"

namespace warpgemm::kernel {

// A Config gives:
//   Tile             a block's M x N; a stage holds 128 bytes of K
//   Cluster          blocks along M, which share B, or along N, which share A
//   kSchedule        how the consumers divide the tiles
//   kStages          the length of the ring
//   kPieceColumns    the width that the epilogue moves at a time, 32 or 64
//   kStagingBuffers  how many such pieces each warp can have on their way to or from global memory
template <class Config, class Element, Major MajorA, Major MajorB, class Activations = epilogue::BuiltIn,
          class Pacing = arch::FullSpeed>
class HopperGemm {
  using Tile = typename Config::Tile;
  using Cluster = typename Config::Cluster;
  static constexpr bool kTakeTurns = Config::kSchedule == Schedule::TakeTurns;
  static constexpr int kClusterSize = Cluster::kM * Cluster::kN;
  static constexpr int kConsumers = 2, kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kGroupRows = kTakeTurns ? Tile::kM : Tile::kM / kConsumers;
  static_assert(Cluster::kM == 1 || Cluster::kN == 1, "a shared tile is multicast to the whole cluster");

  using LayoutA = OperandLayout<Tile::kM, MajorA, kBytesOf<Element>>;
  using LayoutB = OperandLayout<Tile::kN, MajorB, kBytesOf<Element>>;
  using LoaderA = TmaLoader<LayoutA, Cluster::kN>;
  using LoaderB = TmaLoader<LayoutB, Cluster::kM>;
  using Ring = Pipeline<Config::kStages, kClusterSize, Pacing>;
  using GroupTile = warp::WgmmaTile<Shape<kGroupRows, Tile::kN>, Element, LayoutA, LayoutB>;
  using Walk = epilogue::StripWalk<typename GroupTile::Accumulator, Config::kPieceColumns>;
  using DirectWalk = epilogue::StripWalk<typename GroupTile::Accumulator, 32>;
  using Io = epilogue::StagedIo<Element, Walk, Config::kStagingBuffers, Pacing>;
  using Order = TileOrder<Shape<Tile::kM * Cluster::kM, Tile::kN * Cluster::kN>>;
  static constexpr bool kCanStage = kBytesOf<Element> == 2;

  // The block's 64K registers, as each thread of a role holds them.
  static constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;

  // Shared memory, in this order; the swizzled parts come first, for their alignment.
  static constexpr int kStageBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kStagingOffset = Config::kStages * kStageBytes;
  static constexpr int kBiasOffset = kStagingOffset + (kCanStage ? kConsumerWarps * Io::kWarpBytes : 0);
  static constexpr int kRingOffset = kBiasOffset + kConsumers * Tile::kN * sizeof(float);
  static constexpr int kTurnsOffset = kRingOffset + Ring::kBarriers * arch::Mbarrier::kBytes;
  static constexpr int kLoadedOffset = kTurnsOffset + Turns<Pacing>::kBarriers * arch::Mbarrier::kBytes;
  static constexpr int kLoadedBarriers = kConsumerWarps * Config::kStagingBuffers;

 public:
  static constexpr int kThreads = (1 + kConsumers) * arch::kWarpgroupSize, kMinBlocks = 1;
  static constexpr int kDepth = LayoutA::kDepth;
  static constexpr int kSharedBytes = kLoadedOffset + kLoadedBarriers * arch::Mbarrier::kBytes;
  static_assert(kSharedBytes <= arch::Sm90::kSharedBytes, "more shared memory than a Hopper block can have");

  struct Parameters {
    arch::TensorMap a, b;
    epilogue::StagedMatrices staged;
    Gemm gemm;
    Order order;  // of clusters' tiles
    int steps;    // of K
    Activations activations;
  };

  // The operands must have vector rows along MajorA and MajorB.
  static cudaError_t launch(const Gemm& gemm, const Queue& queue, Activations activations = {}) {
    if (!Order::can_number(gemm.output_extent())) return cudaErrorInvalidValue;
    Parameters parameters{.gemm = gemm,
                          .order = Order(gemm.output_extent(), kBandRows / (Tile::kM * Cluster::kM)),
                          .steps = ceil_div(gemm.k, kDepth),
                          .activations = activations};
    if (parameters.order.count() == 0) return cudaSuccess;
    if (parameters.steps > 0) {
      if (const cudaError_t error = LoaderA::encode(parameters.a, gemm.a, gemm.a_extent())) return error;
      if (const cudaError_t error = LoaderB::encode(parameters.b, gemm.b, gemm.b_extent())) return error;
    }
    if (const cudaError_t error = parameters.staged.template encode<typename Walk::Piece>(gemm)) return error;
    const int clusters = std::clamp(queue.sm_count / kClusterSize, 1, parameters.order.count());
    const Grid grid{.blocks = clusters * kClusterSize, .cluster_size = kClusterSize, .starts_early = true};
    return kernel::launch<HopperGemm>(parameters, grid, queue);
  }

  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* shared) {
#if WARPGEMM_HAS_SM90A
    const int warp = arch::warp_id();
    set_up(parameters, arch::shared_address(shared), warp);
    if (warp < arch::kWarpgroupWarps) {
      arch::shrink_registers<kProducerRegisters>();
      if (warp == 0 && arch::elect_one()) produce(parameters, arch::shared_address(shared));
    } else {
      arch::grow_registers<kConsumerRegisters>();
      consume(parameters, shared, warp - arch::kWarpgroupWarps);
    }
#else
    __trap();
#endif
  }

 private:
  // A cluster takes the tile of its own number, and from there on every one that is a whole grid further.
  static WARPGEMM_DEVICE int cluster_id() { return static_cast<int>(blockIdx.x / kClusterSize); }
  static WARPGEMM_DEVICE int cluster_count() { return static_cast<int>(gridDim.x / kClusterSize); }
  static WARPGEMM_DEVICE int rank() { return static_cast<int>(blockIdx.x % kClusterSize); }

  // This block's part of a cluster's tile. It may lie wholly outside the output: the block then multiplies zeros and
  // stores nothing, but still fetches its share for the others.
  static WARPGEMM_DEVICE Position block_tile(const Parameters& parameters, int index) {
    return parameters.order[index].moved(rank() % Cluster::kM * Tile::kM, rank() / Cluster::kM * Tile::kN);
  }

  // Touches no global memory, so it can overlap the end of the previous grid.
  static WARPGEMM_DEVICE void set_up(const Parameters& parameters, arch::SharedAddress shared, int warp) {
    if (warp == 0 && arch::elect_one()) {
      Ring({shared + kRingOffset}).init(kTakeTurns ? arch::kWarpgroupWarps : kConsumerWarps);
      Turns<Pacing>::init({shared + kTurnsOffset});
    } else if (warp == 1 && arch::elect_one()) {
      for (int i = 0; i < kLoadedBarriers; ++i) arch::Mbarrier{shared + kLoadedOffset}[i].init(1);
    } else if (warp == 2 && parameters.steps > 0 && arch::elect_one()) {
      arch::prefetch_tensor_map(parameters.a.map);
      arch::prefetch_tensor_map(parameters.b.map);
      if (parameters.staged.enabled) arch::prefetch_tensor_map(parameters.staged.output.map);
    }
    arch::fence_barrier_init();
    kClusterSize > 1 ? arch::sync_cluster() : __syncthreads();
  }

  static WARPGEMM_DEVICE void produce(const Parameters& parameters, arch::SharedAddress shared) {
    const Ring ring({shared + kRingOffset});
    typename Ring::Cursor cursor;
    for (int index = cluster_id(); index < parameters.order.count(); index += cluster_count()) {
      const Position tile = block_tile(parameters, index);
      if (index == cluster_id()) arch::wait_for_previous_grid();
#pragma unroll 1
      for (int step = 0; step < parameters.steps; ++step, cursor.advance()) {
        const arch::SharedAddress stage = shared + cursor.stage * kStageBytes;
        const arch::Mbarrier full = ring.acquire(cursor, kStageBytes);
        const int k = step * kDepth;
        LoaderA::load(stage, parameters.a, {tile.batch, tile.row, k}, rank(), full);
        Pacing::pause();
        LoaderB::load(stage + LayoutA::kBytes, parameters.b, {tile.batch, tile.column, k}, rank(), full);
      }
    }
    ring.drain(cursor);
  }

  // `warp` counts from the first consumer warp.
  static WARPGEMM_DEVICE void consume(const Parameters& parameters, char* shared_pointer, int warp) {
    const arch::SharedAddress shared = arch::shared_address(shared_pointer);
    const int consumer = warp / arch::kWarpgroupWarps, steps = parameters.steps;
    const int group_row = kTakeTurns ? 0 : consumer * kGroupRows;
    const int warp_row = group_row + warp % arch::kWarpgroupWarps * Walk::Piece::kRows;

    const Ring ring({shared + kRingOffset});
    const GroupTile products(group_row);
    Turns<Pacing> turns({shared + kTurnsOffset}, consumer);
    Io io(parameters.gemm, parameters.staged,
          {.buffers = shared + kStagingOffset + warp * Io::kWarpBytes,
           .loaded = arch::Mbarrier{shared + kLoadedOffset}[warp * Config::kStagingBuffers],
           .bias = reinterpret_cast<float*>(shared_pointer + kBiasOffset) + consumer * Tile::kN,
           .group_barrier = 1 + consumer});

    // Taking turns, a consumer passes over the other's tiles, and their stages.
    typename Ring::Cursor cursor;
    if (kTakeTurns) cursor.skip(consumer * steps);
    const int first = cluster_id() + (kTakeTurns ? consumer * cluster_count() : 0);
    const int stride = cluster_count() * (kTakeTurns ? kConsumers : 1);

    arch::wait_for_previous_grid();
    for (int index = first; index < parameters.order.count(); index += stride) {
      typename GroupTile::Accumulator sum;
      Position origin;
      const auto prepare_epilogue = [&] {
        origin = block_tile(parameters, index).moved(warp_row, 0);
        if constexpr (kCanStage) {
          if (parameters.staged.enabled) io.begin_tile(origin);
        }
      };
      // Starts a step's products, and returns the stage that they read.
      const auto start_step = [&](bool accumulate) {
        const int stage = arch::uniform(cursor.stage);
        ring.wait(cursor);
        products.start(sum, shared + stage * kStageBytes, shared + stage * kStageBytes + LayoutA::kBytes, accumulate);
        cursor.advance();
        return stage;
      };

      // The epilogue is prepared while the tensor cores are busy: with the other's tile, or with this one's first step.
      if (kTakeTurns || steps == 0) prepare_epilogue();
      if (kTakeTurns) turns.take();
      if (steps == 0) {
        sum = {};
        if (kTakeTurns) turns.pass();
      } else {
        int reading = start_step(false);
        if (!kTakeTurns) prepare_epilogue();
#pragma unroll 1
        for (int step = 1; step < steps; ++step) {
          const int next = start_step(true);
          products.wait_previous();
          ring.release(reading);
          reading = next;
        }
        if (kTakeTurns) turns.pass();
        products.wait_all(sum);
        ring.release(reading);
      }
      if (kTakeTurns) cursor.skip(steps);

      if constexpr (kCanStage) {
        if (parameters.staged.enabled) {
          epilogue::finish_unrolled<Walk>(sum, parameters.gemm, parameters.activations, io);
          continue;
        }
      }
      const epilogue::DirectIo<Element, DirectWalk> direct(parameters.gemm, origin);
      epilogue::finish_looped<DirectWalk>(sum, parameters.gemm, parameters.activations, direct);
    }
    io.drain();
  }
};

}  // namespace warpgemm::kernel
