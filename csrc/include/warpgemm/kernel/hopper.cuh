// The Hopper main loop: persistent and warp-specialised. One thread feeds a ring of stages by TMA; one to three
// consumer warpgroups multiply them with wgmma and finish the tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/epilogue/epilogue.cuh"
#include "warpgemm/kernel/hopper_block.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/manner.h"

namespace warpgemm::kernel {

// hopper_block.cuh says what a Config gives.
template <class Config, class Element, Major MajorA, Major MajorB, Fusion Kind = Fusion::Linear,
          class Pacing = arch::FullSpeed>
class HopperGemm {
  using Block = HopperBlock<Config, Element, MajorA, MajorB, Kind, Pacing>;
  using Tile = typename Config::Tile;
  using Cluster = typename Config::Cluster;
  using Operands = typename Block::Operands;
  using Loader = typename Block::Loader;
  using Ring = typename Block::Ring;
  using Accumulator = typename Block::Accumulator;
  using RowSums = typename Block::RowSums;
  using Io = typename Block::Io;
  using Order = typename Block::Order;
  static constexpr bool kTakeTurns = Block::kTakeTurns;

 public:
  static constexpr int kThreads = Block::kThreads, kMinBlocks = Block::kMinBlocks, kSharedBytes = Block::kSharedBytes;
  static constexpr int kDepth = Loader::kDepth;
  static constexpr bool kCanSplit = Block::kCanSplit,
                        kCanSlice = kCanSplit && Kind == Fusion::Linear && !kIsPacked<Element> && !kIsScaled<Element>,
                        kSumsRows = Block::kSumsRows;

  // What a block needs for its first load comes first, and close together.
  struct Parameters {
    Loader operands;
    Order order;  // of clusters' tiles
    int steps, prefetched_steps, split, slices;
    bool stages_epilogue;
    Gemm gemm;  // for the epilogue
    epilogue::StagedMatrices staged;
  };

  // The operands must have vector rows along MajorA and MajorB, and a derivative must satisfy can_stage_epilogue.
  // With a `split` of 2 to 8, that many blocks divide the K of each tile.
  static cudaError_t launch(const Gemm& gemm, Queue queue, int split = 1) {
    const bool stages_epilogue = can_stage_epilogue(gemm);
    if (!Order::can_number(gemm.output_extent()) || (split > 1 && !kCanSplit) || (gemm.batch_slices_k && !kCanSlice) ||
        (kIsDerivative<Kind> && !stages_epilogue)) {
      return cudaErrorInvalidValue;
    }
    const int tiles = Order::count_of(gemm.output_extent());
    if (tiles == 0) return cudaSuccess;

    const int size = split * Block::kSharers, slices = gemm.batch_slices_k ? gemm.batch : 1;
    const int room = std::max(arch::sms_in_clusters(queue.sm_count, size) / size, 1);
    const int clusters = split * slices > 1 ? tiles : std::min(tiles, room);  // a divided tile is its block's only one
    const int steps = gemm.pairs() * ceil_div(gemm.k, kDepth);
    const Manner manner = manner_of(gemm,
                                    {.tile_m = Tile::kM,
                                     .tile_n = Tile::kN,
                                     .tiles = tiles,
                                     .cluster_size = size,
                                     .steps = steps * Tile::kK / (split * slices)},
                                    queue.sm_count);
    Parameters parameters{.order = Order(gemm.output_extent(), manner.band_rows / (Tile::kM * Cluster::kM)),
                          .steps = steps,
                          .prefetched_steps = ceil_div(manner.prefetched_steps, Tile::kK),
                          .split = split,
                          .slices = slices,
                          .stages_epilogue = stages_epilogue,
                          .gemm = Block::kSwaps ? gemm.transposed_epilogue() : gemm};
    if (const cudaError_t error = parameters.operands.encode(gemm, manner.reads_b_once)) return error;
    if (stages_epilogue) {
      if (const cudaError_t error = parameters.staged.template encode<typename Block::Team>(gemm)) return error;
    }
    queue.starts_early = queue.starts_early && manner.starts_early;
    return kernel::launch<HopperGemm>(parameters, {.blocks = clusters * size, .cluster_size = size}, queue);
  }

  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* shared) {
#if WARPGEMM_HAS_SM90A
    const int warp = arch::warp_id();
    set_up(parameters, arch::shared_address(shared), warp);
    if (warp >= Block::kConsumerWarps) {
      // Unless it multicasts, the producer needs only the barriers that it has set up itself, and waits for nobody.
      Block::kSharers > 1 ? arch::arrive_in_cluster() : arch::arrive_threads<kThreads>(kSetUpBarrier);
      if constexpr (Block::kMovesRegisters) arch::shrink_registers<Block::kProducerRegisters>();
      if (Block::kSharers > 1) arch::wait_for_cluster();
      if (warp == Block::kConsumerWarps) arch::by_one_lane([&] { produce(parameters, arch::shared_address(shared)); });
      if (Share::is_split()) {  // its two barriers count every thread
        meet_cluster();
        meet_cluster();
      }
    } else {
      if (Block::kSharers > 1) arch::arrive_in_cluster();
      if (warp == 0) arch::by_one_lane([&] { prefetch(parameters); });
      Block::kSharers > 1 ? arch::wait_for_cluster() : arch::sync_threads<kThreads>(kSetUpBarrier);
      if constexpr (Block::kMovesRegisters) arch::grow_registers<Block::kConsumerRegisters>();
      consume(parameters, Share(parameters), shared, warp);
    }
#else
    __trap();
#endif
  }

 private:
  // A block's share of the work. Its cluster takes the tile of its own number, and from there on every one that is a
  // whole grid further.
  struct Share {
    int size, cluster, clusters, rank;
    Steps steps;

    WARPGEMM_DEVICE explicit Share(const Parameters& parameters)
        : size(kCanSplit ? parameters.split : Block::kSharers),
          cluster(kCanSplit ? arch::cluster_id() : static_cast<int>(blockIdx.x / size)),
          clusters(kCanSplit ? arch::cluster_count() : static_cast<int>(gridDim.x / size)),
          rank(static_cast<int>(blockIdx.x) - cluster * size),
          steps{0, parameters.steps} {
      if (kCanSlice && parameters.slices > 1) steps = steps.share(parameters.order[cluster].batch, parameters.slices);
      if (is_split()) steps = steps.share(rank, size);
    }

    static WARPGEMM_DEVICE bool is_split() { return kCanSplit && arch::cluster_size() > 1; }

    // This block's part of a cluster's tile. It may lie wholly outside the output: the block then multiplies zeros and
    // stores nothing, but still fetches its share for the others.
    WARPGEMM_DEVICE Position tile(const Parameters& parameters, int index) const {
      if (Block::kSharers == 1) return parameters.order[index];
      return parameters.order[index].moved(rank % Cluster::kM * Tile::kM, rank / Cluster::kM * Block::kOutputColumns);
    }
  };

  // The named barriers; from the last on, each consumer has one.
  static constexpr int kSetUpBarrier = 0, kConsumersBarrier = 1, kFirstGroupBarrier = 2;

  static WARPGEMM_DEVICE void meet_cluster() {
    arch::arrive_in_cluster();
    arch::wait_for_cluster();
  }

  // Touches no global memory, so it can overlap the end of the previous grid.
  static WARPGEMM_DEVICE void set_up(const Parameters& parameters, arch::SharedAddress shared, int warp) {
    if (warp == Block::kConsumerWarps) {
      Ring({shared + Block::kRingOffset}).init(kTakeTurns ? arch::kWarpgroupWarps : Block::kConsumerWarps);
    } else if (warp == 1) {
      if (kTakeTurns) arch::by_one_lane([&] { Turns<Pacing>::init({shared + Block::kTurnsOffset}); });
      for (int i = arch::lane_id(); i < Block::kLoadedBarriers; i += kWarpSize)
        arch::Mbarrier{shared + Block::kLoadedOffset}[i].init(1);
    }
    arch::fence_barrier_init();
    __syncwarp();
  }

  // While the previous grid ends, brings the first steps as far as L2. The tiles that share an operand take turns.
  static WARPGEMM_DEVICE void prefetch(const Parameters& parameters) {
    if (parameters.steps == 0) return;
    const Share share(parameters);
    const Position tile = share.tile(parameters, share.cluster);
    parameters.operands.prefetch_maps(tile);
    if (parameters.stages_epilogue) arch::prefetch_tensor_map(parameters.staged.output);
    const int rows = parameters.order.band_tiles(), columns = parameters.order.columns();
    const int first = share.steps.first, end = first + min(share.steps.count, parameters.prefetched_steps);
#pragma unroll 1
    for (int step = first + tile.row / (Tile::kM * Cluster::kM); step < end; step += rows)
      parameters.operands.prefetch_b(tile, step, share.rank);
#pragma unroll 1
    for (int step = first + tile.column / (Block::kOutputColumns * Cluster::kN); step < end; step += columns)
      parameters.operands.prefetch_a(tile, step, share.rank);
  }

  static WARPGEMM_DEVICE void produce(const Parameters& parameters, arch::SharedAddress shared) {
    const Share share(parameters);
    const Ring ring({shared + Block::kRingOffset});
    typename Ring::Cursor cursor;
    for (int index = share.cluster; index < parameters.order.count(); index += share.clusters) {
      const Position tile = share.tile(parameters, index);
      if (index == share.cluster) arch::follow_previous_grid();
#pragma unroll 1
      for (int step = 0; step < share.steps.count; ++step, cursor.advance()) {
        const arch::Mbarrier full = ring.acquire(cursor, parameters.operands.arriving_bytes(tile));
        Pacing::pause();
        parameters.operands.load(shared + cursor.stage * Loader::kBytes, tile, share.steps.first + step, share.rank,
                                 full);
      }
    }
    ring.drain(cursor);
  }

  static WARPGEMM_DEVICE void consume(const Parameters& parameters, const Share& share, char* shared_pointer,
                                      int warp) {
    const Gemm& gemm = parameters.gemm;
    const arch::SharedAddress shared = arch::shared_address(shared_pointer);
    const int consumer = warp / arch::kWarpgroupWarps, steps = share.steps.count;
    const int group_row = kTakeTurns ? 0 : consumer * Block::kGroupRows;
    const int warp_row = group_row + warp % arch::kWarpgroupWarps * 16;

    // The blocks of a split tile deal its teams' rows out among themselves.
    const int team = warp / Block::Team::kWarps, first_of_team = team * Block::Team::kWarps;
    const bool has_rows = Block::kFinishingWarps == Block::kConsumerWarps || warp < Block::kFinishingWarps;
    const bool finishes = has_rows && (!Share::is_split() || team % share.size == share.rank);

    const Ring ring({shared + Block::kRingOffset});
    const typename Block::GroupTile products(group_row, gemm);
    Turns<Pacing> turns({shared + Block::kTurnsOffset}, consumer);
    Io io(gemm, parameters.staged,
          {.buffers = shared + Block::kStagingOffset + first_of_team * Io::kWarpBytes,
           .loaded = arch::Mbarrier{shared + Block::kLoadedOffset}[first_of_team * Io::kWarpBarriers],
           .vectors = reinterpret_cast<float*>(shared_pointer + Block::kVectorsOffset + consumer * Io::kVectorsBytes),
           .group_barrier = kFirstGroupBarrier + consumer});

    // Taking turns, a consumer passes over the other's tiles, and their stages.
    typename Ring::Cursor cursor;
    if (kTakeTurns) cursor.skip(consumer * steps);
    const int first = share.cluster + (kTakeTurns ? consumer * share.clusters : 0);
    const int stride = share.clusters * (kTakeTurns ? Block::kConsumers : 1);

    arch::follow_previous_grid();
    for (int index = first; index < parameters.order.count(); index += stride) {
      Accumulator sum;
      RowSums row_sums;
      Position origin;
      const auto prepare_epilogue = [&] {
        const Position tile = share.tile(parameters, index);
        origin = (Block::kSwaps ? tile.transposed() : tile).moved(warp_row, 0);
        row_sums.begin_tile(gemm, warp_row, origin.column / Tile::kN, ceil_div(gemm.n, Tile::kN));
        if constexpr (Block::kCanStage) {
          if (parameters.stages_epilogue) io.begin_tile(origin, finishes);
        }
      };
      // The epilogue is prepared while there is something else to wait for: the other's turn, or the first stage of a
      // kernel that is meant for one wave; else this tile's first products.
      constexpr bool kPreparesFirst = kTakeTurns || kCanSplit;

      const auto multiply = [&]<class GroupTile>(const GroupTile& tile) {
        // Starts a step's products, and returns the stage that they read.
        const auto start_step = [&](bool accumulate) {
          const int stage = arch::uniform(cursor.stage);
          ring.wait(cursor);
          tile.template start<Tile::kK>(sum, shared + stage * Loader::kBytes, accumulate);
          cursor.advance();
          return stage;
        };
        if constexpr (GroupTile::kFinishesStage) {
          ring.release(start_step(false));
          if (!kPreparesFirst) prepare_epilogue();
#pragma unroll 1
          for (int step = 1; step < steps; ++step) ring.release(start_step(true));
        } else {
          int reading = start_step(false);
          if (!kPreparesFirst) prepare_epilogue();
          row_sums.add(shared + reading * Loader::kBytes);
#pragma unroll 1
          for (int step = 1; step < steps; ++step) {
            const int next = start_step(true);
            tile.wait_previous();
            ring.release(reading);
            reading = next;
            row_sums.add(shared + reading * Loader::kBytes);
          }
          if (kTakeTurns) turns.pass();
          warp::wait_for_sums(sum);
          ring.release(reading);
        }
      };

      if (kPreparesFirst || steps == 0) prepare_epilogue();
      if (kTakeTurns) turns.take();
      if (steps == 0) {
        sum = {};
        if (kTakeTurns) turns.pass();
      } else if constexpr (Operands::kHasQuickTile) {
        gemm.group == packed::kLargestGroup ? multiply(typename Operands::QuickTile(group_row, gemm))
                                            : multiply(products);
      } else {
        multiply(products);
      }
      if (kTakeTurns) cursor.skip(steps);

      if (Share::is_split())
        sum_cluster(sum, row_sums, share, shared_pointer + warp * Block::kPartialBytes, has_rows, finishes);
      if (!finishes) continue;
      row_sums.store(gemm, origin);
      decltype(auto) finished = warp::converted<SumOf<Element>>(sum);
      finish(finished, parameters, io, origin);
    }
    // A split block stays until no other reads its sums. A warp that has stored its tile has finished reading them.
    if (Share::is_split()) arch::arrive_in_cluster();
    io.drain();
    if (Share::is_split()) arch::wait_for_cluster();
  }

  // Leaves the whole tile's sums in the warps that finish them.
  static WARPGEMM_DEVICE void sum_cluster(Accumulator& sum, RowSums& row_sums, const Share& share, char* buffer,
                                          bool has_rows, bool finishes) {
    arch::sync_threads<Block::kConsumerWarps * kWarpSize>(kConsumersBarrier);  // no warp still multiplies the stages
    Pacing::pause();
    if (has_rows && !finishes) {
      ClusterSum own(buffer);
      own.leave(sum.strips[0].values);
      if constexpr (kSumsRows) own.leave(row_sums.values);
      arch::fence_for_cluster();
    }
    meet_cluster();
    Pacing::pause();
#pragma unroll 1
    for (int i = 1; i < (finishes ? share.size : 0); ++i) {
      const int rank = share.rank + i < share.size ? share.rank + i : share.rank + i - share.size;
      ClusterSum other(buffer);
      other.take(sum.strips[0].values, rank);
      if constexpr (kSumsRows) other.take(row_sums.values, rank);
    }
  }

  static WARPGEMM_DEVICE void finish(typename Block::Finished& sum, const Parameters& parameters, Io& io,
                                     Position origin) {
    const epilogue::BuiltIn activations;
    if constexpr (kIsDerivative<Kind>) {
      epilogue::finish_unrolled<Kind, typename Block::Walk>(sum, parameters.gemm, activations, io);
    } else {
      if constexpr (Block::kCanStage) {
        if (parameters.stages_epilogue) {
          return epilogue::finish_unrolled<Kind, typename Block::Walk>(sum, parameters.gemm, activations, io);
        }
      }
      const epilogue::DirectIo<Element, typename Block::DirectWalk> direct(parameters.gemm, origin);
      epilogue::finish_looped<Kind, typename Block::DirectWalk>(sum, parameters.gemm, activations, direct);
    }
  }
};

}  // namespace warpgemm::kernel
