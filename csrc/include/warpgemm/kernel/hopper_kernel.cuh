// Composes a Hopper main loop, a tile scheduler and an epilogue into a kernel, and gives each warp its role.
#pragma once

#include <type_traits>

#include "warpgemm/epilogue/io/direct.cuh"
#include "warpgemm/epilogue/io/staged.cuh"
#include "warpgemm/epilogue/io/subtile_iterator.h"
#include "warpgemm/epilogue/tile.cuh"
#include "warpgemm/kernel/grouping.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/mainloop/cluster_reduction.cuh"
#include "warpgemm/mainloop/hopper.cuh"
#include "warpgemm/mainloop/hopper_swapped.cuh"
#include "warpgemm/scheduler/persistent.cuh"
#include "warpgemm/scheduler/runtime_persistent.cuh"

namespace warpgemm::kernel {

template <mainloop::Mainloop MainloopType, scheduler::ClusterTileScheduler Scheduler, epilogue::Epilogue EpilogueType>
class HopperKernel {
 public:
  using Mainloop = MainloopType;
  using Epilogue = EpilogueType;
  using Arguments = typename Scheduler::Arguments;
  static constexpr bool kTakesTerms = requires { requires Mainloop::Loader::kTakesTerms; } && !Scheduler::kReadsMemory;
  static constexpr bool kTakesStack = requires { requires Mainloop::Loader::kTakesStack; } && !Scheduler::kReadsMemory;
  static constexpr bool kGathers = mainloop::kGathersRows<typename Mainloop::Config>;
  static constexpr bool kHasDirectIo = Mainloop::Config::kHasDirectIo && !Epilogue::kRequiresTma;

 private:
  using Config = typename Mainloop::Config;
  using Element = typename Mainloop::Element;
  using Delays = typename Mainloop::Delays;
  using Accumulator = typename Mainloop::Accumulator;
  using RowSums = typename Mainloop::RowSums;
  static constexpr bool kSwaps = Mainloop::kSwapsOperands, kIsPingPong = Mainloop::kIsPingPong;
  static constexpr bool kCopies = Mainloop::kCopyingWarps > 0;
  static constexpr int kConsumerWarps = Mainloop::kConsumerWarps, kAccumulators = Epilogue::kAccumulators;
  static_assert(kAccumulators == Mainloop::kAccumulators);

  // The epilogue's operands go through shared memory and TMA where they can, and directly otherwise.
  static constexpr bool kHasStagedIo = sizeof(ResultOf<Element>) == 2;
  static constexpr int kDirectColumns = kIsPacked<Element> || kIsScaled<Element> ? 16 : 32;  // as registers allow
  using Converted = typename Accumulator::template Of<AccOf<Element>>;
  using Iterator = std::conditional_t<Mainloop::kHasRuntimeTile,
                                      epilogue::ColumnMajorIterator<Converted, Config::kSubtileColumns, kAccumulators>,
                                      epilogue::SubtileIterator<Converted, Config::kSubtileColumns, kAccumulators>>;
  using DirectIterator = epilogue::SubtileIterator<Converted, kDirectColumns / kAccumulators, kAccumulators>;
  using Team = std::conditional_t<kSwaps, epilogue::TransposingTeam<typename Iterator::Fragment>,
                                  epilogue::WarpTeam<typename Iterator::Fragment>>;
  using StagedIo = epilogue::StagedIo<Element, Epilogue, Iterator, Team, Config::kStagingBuffers, !kIsPingPong, Delays,
                                      kGroupingOf<Scheduler> == Grouping::Rows>;
  using DirectIo = epilogue::DirectIo<Element, Epilogue, DirectIterator, kSwaps>;

  // Shared memory, in this order after the stages. The swizzled parts come first, for their alignment.
  static constexpr int kStagingOffset = Mainloop::kStagesBytes;
  static constexpr int kVectorsOffset =
      kStagingOffset + (kHasStagedIo ? Mainloop::kWarpsWithRows * StagedIo::kWarpBytes : 0);
  static constexpr int kBarriersOffset = kVectorsOffset + Mainloop::kConsumers * StagedIo::kVectorsBytes;
  static constexpr int kLoadBarriers = Mainloop::kWarpsWithRows * StagedIo::kWarpBarriers;
  static_assert(kStagingOffset + Mainloop::kOverreadBytes <= kBarriersOffset,
                "a short tile's wgmma must stay inside the block's data");

  // A tile that a cluster splits is its block's only one, so the reduction reuses the stages. 4 is for the row sums.
  static constexpr int kPartialBytes = mainloop::ClusterReduction::kWarpBytes<Mainloop::kAccRegisters + 4>;
  static_assert(!Mainloop::kCanSplitInCluster || Mainloop::kWarpsWithRows * kPartialBytes <= kStagingOffset);

  // The named barriers. From the last one on, each consumer has its own.
  static constexpr int kSetUpBarrier = 0, kConsumersBarrier = 1, kFirstGroupBarrier = 2;

 public:
  static constexpr int kThreads = Mainloop::kThreads;
  static constexpr int kSharedBytes = kBarriersOffset + (Mainloop::kBarriers + kLoadBarriers) * arch::Mbarrier::kBytes;
  // Where there is room, the next kernel's block can start beside this one.
  static constexpr int kMinBlocks = !Mainloop::kMovesRegisters && 2 * kSharedBytes < arch::Sm90::kSharedBytes ? 2 : 1;
  static_assert(kSharedBytes <= arch::Sm90::kSharedBytes, "more shared memory than a Hopper block can have");

  // What a block needs for its first load comes first, and close together.
  struct Params {
    typename Mainloop::Loader loader;
    typename Scheduler::Params scheduler;
    int prefetched_k_tiles;
    bool uses_tma;  // in the epilogue
    Extent output;  // this and the epilogue are transposed if the accumulator is
    Epilogue epilogue;
    Problem problem;
    typename StagedIo::Params staged;
  };

  // The operands must have vector rows along their major dimensions.
  static cudaError_t launch(const Problem& problem, const Epilogue& epilogue, const Queue& queue,
                            const Arguments& arguments = {}) {
    return launch_by(problem, epilogue, queue, arguments, kernel::launch<HopperKernel>);
  }

  // It ends in `start(params, grid, queue)`.
  static cudaError_t launch_by(Problem problem, Epilogue epilogue, Queue queue, const Arguments& arguments,
                               auto start) {
    const bool gathers = problem.groups.gathered_rows != nullptr;
    if (problem.groups.side != kGroupingOf<Scheduler> || gathers != kGathers) return cudaErrorInvalidValue;
    if (problem.groups) epilogue = in_windows(epilogue, problem), problem = problem.in_windows();
    const Extent output = problem.output_extent();
    const bool uses_tma = epilogue::can_use_tma(epilogue, output, ElementTraits<ResultOf<Element>>::kType) &&
                          epilogue::contains(Config::kStagedActivations, epilogue::activation_of(epilogue));
    if (!Scheduler::accepts(problem, arguments) || !(uses_tma || kHasDirectIo)) return cudaErrorInvalidValue;
    if ((problem.terms[0].k > 0 && !kTakesTerms) || (problem.stack && !kTakesStack)) return cudaErrorInvalidValue;

    Params params{.scheduler = Scheduler::make_params(problem, arguments, queue.sm_count),
                  .uses_tma = uses_tma,
                  .output = kSwaps ? output.transposed() : output,
                  .epilogue = kSwaps ? epilogue::transposed(epilogue) : epilogue,
                  .problem = problem};
    if (params.scheduler.grid.blocks == 0) return cudaSuccess;
    const scheduler::L2Policy& l2 = params.scheduler.l2;
    params.prefetched_k_tiles = ceil_div(l2.prefetched_k_lines, Mainloop::Tile::kK);
    int acc_columns = Iterator::kColumns;
    cudaError_t error;
    if constexpr (Mainloop::kHasRuntimeTile) {
      acc_columns = arguments.rows;
      error = params.loader.encode(problem, l2.evicts_b_first, arguments, Mainloop::kStagesBytes);
    } else {
      error = params.loader.encode(problem, l2.evicts_b_first);
    }
    if (error == cudaSuccess && uses_tma) error = params.staged.encode(epilogue, output, acc_columns);
    if (error != cudaSuccess) return error;
    queue.starts_early = queue.starts_early && l2.uses_pdl;
    return start(params, params.scheduler.grid, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
#if WARPGEMM_HAS_SM90A
    const int warp = arch::warp_id();
    const bool multicasts = Mainloop::multicasts(params.loader);
    set_up(params, shared, warp);
    // A producer needs only the barriers that it has initialised, unless it multicasts or shares them with others.
    const bool has_waited = kCopies && !multicasts;
    if (has_waited) __syncthreads();
    if (warp >= kConsumerWarps) {
      if (!has_waited) multicasts ? arch::arrive_in_cluster() : arch::arrive_threads<kThreads>(kSetUpBarrier);
      if constexpr (Mainloop::kMovesRegisters) arch::shrink_registers<Mainloop::kProducerRegisters>();
      if (multicasts) arch::wait_for_cluster();
      if (is_producer(warp)) produce(params, shared, warp - kConsumerWarps);
      if (Scheduler::splits_in_cluster()) {  // the reduction's two barriers count every thread
        sync_cluster();
        sync_cluster();
      }
    } else {
      if (multicasts) arch::arrive_in_cluster();
      if constexpr (!Scheduler::kReadsMemory) {
        if (warp == 0) arch::by_one_lane([&] { prefetch(params); });
      }
      if (!has_waited) multicasts ? arch::wait_for_cluster() : arch::sync_threads<kThreads>(kSetUpBarrier);
      if constexpr (Mainloop::kMovesRegisters) arch::grow_registers<Mainloop::kConsumerRegisters>();
      consume(params, shared, warp);
    }
#else
    __trap();
#endif
  }

 private:
  static WARPGEMM_DEVICE typename Mainloop::Storage mainloop_storage(char* shared) {
    return {.stages = arch::shared_address(shared), .barriers = {arch::shared_address(shared) + kBarriersOffset}};
  }

  static WARPGEMM_DEVICE arch::Mbarrier load_barrier(char* shared, int index) {
    return mainloop_storage(shared).barriers[Mainloop::kBarriers + index];
  }

  static WARPGEMM_DEVICE bool is_producer(int warp) {
    return warp >= kConsumerWarps && warp < kConsumerWarps + Mainloop::kProducerWarps;
  }

  static WARPGEMM_DEVICE void sync_cluster() {
    arch::arrive_in_cluster();
    arch::wait_for_cluster();
  }

  // This touches no operand, so it can overlap the end of the previous grid. Several warps share it, since it stands
  // between a block's start and its first load.
  static WARPGEMM_DEVICE void set_up(const Params& params, char* shared, int warp) {
    if (is_producer(warp)) {
      const auto pipeline = mainloop_storage(shared).pipeline(params.loader);
      constexpr int kArrivals = 1 + Mainloop::kCopyingWarps * kWarpSize;
      if (!kCopies || warp == kConsumerWarps)
        pipeline.init(warp - kConsumerWarps, Mainloop::kWarpsReadingStage, kArrivals);
    } else if (warp == 1) {
      arch::by_one_lane([&] {
#pragma unroll
        for (int i = 0; i < kLoadBarriers; ++i) load_barrier(shared, i).init(1);
      });
    } else if (warp == 2) {
      arch::by_one_lane([&] { params.loader.prefetch_maps(), params.staged.prefetch_map(); });
    }
    arch::fence_barrier_init();
    __syncwarp();
  }

  // While the previous grid ends, this brings the first k-tiles into L2.
  static WARPGEMM_DEVICE void prefetch(const Params& params) {
    if (params.problem.k == 0) return;
    const Scheduler scheduler(params.scheduler);
    const Position tile = scheduler.origin(scheduler.first());
    const scheduler::KRange k = scheduler.k_range(scheduler.first());
    const scheduler::PrefetchShare of_a = scheduler.share_of_a(tile), of_b = scheduler.share_of_b(tile);
    const OperandOrigins operands = OperandOrigins::of(tile);
    const int end = k.first + min(k.count, params.prefetched_k_tiles);
#pragma unroll 1
    for (int i = k.first + of_b.first; i < end; i += of_b.stride)
      params.loader.prefetch_b(operands, i, scheduler.rank());
#pragma unroll 1
    for (int i = k.first + of_a.first; i < end; i += of_a.stride)
      params.loader.prefetch_a(operands, i, scheduler.rank());
  }

  static WARPGEMM_DEVICE void produce(const Params& params, char* shared, int index) {
    if (Scheduler::kReadsMemory) arch::pdl_wait();
    const Scheduler scheduler(params.scheduler);
    typename Mainloop::Producer producer(params.loader, mainloop_storage(shared), index);
    for (auto work = scheduler.first(); scheduler.has(work); work = scheduler.next(work)) {
      const OperandOrigins tile = scheduler::operands_of(scheduler, work);
      if (!Scheduler::kReadsMemory && work == scheduler.first()) arch::pdl_wait();  // as late as possible
      producer.load(tile, scheduler.k_range(work), scheduler.rank());
    }
    producer.drain();
  }

  static WARPGEMM_DEVICE void consume(const Params& params, char* shared, int warp) {
    if (Scheduler::kReadsMemory) arch::pdl_wait();
    const Scheduler scheduler(params.scheduler);
    const int index = warp / arch::kWarpgroupWarps;
    typename Mainloop::Consumer consumer(params.loader, params.problem, mainloop_storage(shared), index);
    const int warp_row = consumer.first_row() + warp % arch::kWarpgroupWarps * 16;

    // Blocks that split a tile's K divide the epilogue among themselves, team by team.
    const int team = warp / Team::kWarps, first_of_team = team * Team::kWarps;
    const bool has_rows = Mainloop::kWarpsWithRows == kConsumerWarps || warp < Mainloop::kWarpsWithRows;
    const bool runs_epilogue =
        has_rows && (!Scheduler::splits_in_cluster() || team % scheduler.cluster_size() == scheduler.rank());
    StagedIo io(params.staged, params.output,
                {.buffers = arch::shared_address(shared) + kStagingOffset + first_of_team * StagedIo::kWarpBytes,
                 .loaded = load_barrier(shared, first_of_team * StagedIo::kWarpBarriers),
                 .vectors = reinterpret_cast<float*>(shared + kVectorsOffset + index * StagedIo::kVectorsBytes),
                 .group_barrier = kFirstGroupBarrier + index});

    // In ping-pong, a consumer passes over every other tile.
    const auto past_others_tile = [&](auto work, bool is_others) {
      if (!is_others) return work;
      consumer.skip(scheduler.k_range(work));
      return scheduler.next(work);
    };
    auto work = past_others_tile(scheduler.first(), kIsPingPong && index == 1);
    if (!Scheduler::kReadsMemory) arch::pdl_wait();
    for (; scheduler.has(work); work = past_others_tile(scheduler.next(work), kIsPingPong)) {
      if constexpr (kGroupingOf<Scheduler> == Grouping::Rows && !kIsPingPong && !kSwaps && Mainloop::kConsumers > 1) {
        if (const OperandOrigins tile = scheduler.operands(work); tile.a.row + consumer.first_row() >= tile.a_end) {
          consumer.stand_by(scheduler.k_range(work));
          continue;
        }
      }
      Accumulator acc;
      RowSums row_sums;
      Position origin;
      consumer.multiply(acc, row_sums, scheduler.k_range(work).count, [&] {
        const Position tile = scheduler.origin(work);
        origin = (kSwaps ? tile.transposed() : tile).moved(warp_row, 0);
        row_sums.begin_tile(params.problem, warp_row, origin.column, Mainloop::Tile::kN);
        if constexpr (kHasStagedIo) {
          if (!kHasDirectIo || params.uses_tma)
            io.begin_tile(epilogue_of_tile(params.epilogue, scheduler, work), origin, runs_epilogue);
        }
      });
      if (Scheduler::splits_in_cluster())
        reduce_over_cluster(acc, row_sums, scheduler, shared + warp * kPartialBytes, has_rows, runs_epilogue);
      if (!runs_epilogue) continue;
      row_sums.store(params.problem, origin);
      decltype(auto) converted = warp::converted<AccOf<Element>>(acc);
      apply_epilogue(epilogue_of_tile(params.epilogue, scheduler, work), converted, params, io, origin);
    }
    // A block stays until no other reads its partial results. A warp that has run its epilogue has read them all.
    if (Scheduler::splits_in_cluster()) arch::arrive_in_cluster();
    io.drain();
    if (Scheduler::splits_in_cluster()) arch::wait_for_cluster();
  }

  // Leaves the totals in the warps that run the epilogue.
  static WARPGEMM_DEVICE void reduce_over_cluster(Accumulator& acc, RowSums& row_sums, const Scheduler& scheduler,
                                                  char* buffer, bool has_rows, bool runs_epilogue) {
    arch::sync_threads<kConsumerWarps * kWarpSize>(kConsumersBarrier);  // no warp still multiplies the stages
    // One barrier is enough. But after only one, racecheck now and then reports another warpgroup's earlier loads.
    if constexpr (Mainloop::kConsumers > 1 && (kIsPacked<Element> || kIsBlockScaled<Element> || Mainloop::kSumsRows))
      arch::sync_threads<kConsumerWarps * kWarpSize>(kConsumersBarrier);
    Delays::pause();
    if (has_rows && !runs_epilogue) {
      mainloop::ClusterReduction own(buffer);
      own.publish(acc.fragments[0].values);
      if constexpr (Mainloop::kSumsRows) own.publish(row_sums.values);
      arch::fence_for_cluster();
    }
    sync_cluster();
    Delays::pause();
    const int size = scheduler.cluster_size();
#pragma unroll 1
    for (int i = 1; i < (runs_epilogue ? size : 0); ++i) {
      const int rank = scheduler.rank() + i < size ? scheduler.rank() + i : scheduler.rank() + i - size;
      mainloop::ClusterReduction other(buffer);
      other.add(acc.fragments[0].values, rank);
      if constexpr (Mainloop::kSumsRows) other.add(row_sums.values, rank);
    }
  }

  static WARPGEMM_DEVICE void apply_epilogue(const Epilogue& epilogue, Converted& acc, const Params& params,
                                             StagedIo& io, Position origin) {
    if constexpr (kHasStagedIo) {
      if (!kHasDirectIo || params.uses_tma) {
        epilogue::UnrolledTile<Iterator, StagedIo, Config::kStagedActivations> tile(acc, io);
        return epilogue.apply(tile);
      }
    }
    if constexpr (kHasDirectIo) {
      DirectIo direct(params.output, origin);
      epilogue::apply_in_loop<DirectIterator>(epilogue, acc, direct);
    }
  }
};

// The usual composition. mainloop/hopper.cuh says what a Config gives.
template <class Config, class Element, Major MajorA, Major MajorB, class Epilogue,
          class Mainloop = mainloop::Hopper<Config, Element, MajorA, MajorB, Epilogue::kAccumulators>>
using PersistentHopperKernel = HopperKernel<Mainloop, scheduler::Persistent<Mainloop>, Epilogue>;

// The same with the tokens along wgmma's N. mainloop/hopper_swapped.cuh says what its Config gives.
template <class Config, class Element, Major MajorA, Major MajorB, class Epilogue,
          class Mainloop = mainloop::HopperSwapped<Config, Element, MajorA, MajorB, Epilogue::kAccumulators>>
using SwappedHopperKernel = HopperKernel<Mainloop, scheduler::RuntimePersistent<Mainloop>, Epilogue>;

}  // namespace warpgemm::kernel
