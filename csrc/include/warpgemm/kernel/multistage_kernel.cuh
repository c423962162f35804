// Composes a multistage main loop, a tile scheduler and an epilogue into a kernel.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "warpgemm/epilogue/io/direct.cuh"
#include "warpgemm/epilogue/io/wmma_iterator.cuh"
#include "warpgemm/epilogue/tile.cuh"
#include "warpgemm/kernel/grouping.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/mainloop/multistage.cuh"
#include "warpgemm/scheduler/single_tile.cuh"

namespace warpgemm::kernel {

template <mainloop::Mainloop MainloopType, scheduler::TileScheduler Scheduler, epilogue::Epilogue EpilogueType>
class MultistageKernel {
 public:
  using Mainloop = MainloopType;
  using Epilogue = EpilogueType;
  using Arguments = typename Scheduler::Arguments;

 private:
  using Config = typename Mainloop::Config;
  using Policy = typename Mainloop::Policy;
  using Element = typename Mainloop::Element;
  using WarpShape = typename Config::WarpTile;
  static constexpr bool kSwaps = Mainloop::kSwapsOperands;
  static_assert(Epilogue::kAccumulators == Mainloop::kAccumulators);

  // Subtiles are narrow where registers are scarce: for fp32 and fp64, whose activations are long; for epilogues that
  // hold several subtiles at once, or values for each row; and beside the two stages that Turing has room for.
  static constexpr int kColumns = Swapped<WarpShape, kSwaps>::kN / Epilogue::kAccumulators;
  static constexpr bool kHasSpareRegisters =
      Epilogue::kAccumulators == 1 && Epilogue::kInputOrder == epilogue::InputOrder::ByOperand &&
      Epilogue::Operands::count(epilogue::OperandKind::PerRow) == 0 && Config::kStages > 2;
  static constexpr int kSubtileColumns =
      kBytesOf<Element> > 2 ? 16 : (kHasSpareRegisters ? kColumns : std::min(32, kColumns));

  using Converted = std::remove_reference_t<decltype(warp::converted<AccOf<Element>>(
      std::declval<typename Mainloop::Accumulator&>()))>;
  using Iterator = std::conditional_t<Policy::kOpClass == OpClass::WmmaTensorOp,
                                      epilogue::WmmaIterator<WarpShape, typename Policy::Instruction::Shape, Element>,
                                      epilogue::SubtileIterator<Converted, kSubtileColumns, Epilogue::kAccumulators>>;
  using Io = epilogue::DirectIo<Element, Epilogue, Iterator, kSwaps, /*WidensStores=*/!kSwaps>;
  static_assert(Mainloop::kWarps * Iterator::kScratchBytes <= Mainloop::kStagesBytes, "the epilogue reuses the stages");

 public:
  static constexpr int kThreads = Mainloop::kThreads, kMinBlocks = Config::kMinBlocks;
  static constexpr int kSharedBytes = Mainloop::kStagesBytes;

  struct Params {
    Problem problem;
    typename Scheduler::Params scheduler;
    Extent output;  // this and the epilogue are transposed if the accumulator is
    Epilogue epilogue;
  };

  // Unless Config::kGathers, the operands must have vector rows along their major dimensions.
  static cudaError_t launch(const Problem& problem, const Epilogue& epilogue, const Queue& queue,
                            const Arguments& arguments = {}) {
    return launch_by(problem, epilogue, queue, arguments, kernel::launch<MultistageKernel>);
  }

  // Like `launch`, but hands the parameters to `start(params, grid, queue)`, as a kernel that NVRTC compiled needs.
  static cudaError_t launch_by(Problem problem, Epilogue epilogue, const Queue& queue, const Arguments& arguments,
                               auto start) {
    if (problem.has_terms_or_stack() || problem.groups.gathered_rows != nullptr) return cudaErrorInvalidValue;
    if (problem.groups.side != kGroupingOf<Scheduler>) return cudaErrorInvalidValue;
    if (problem.groups) epilogue = in_windows(epilogue, problem), problem = problem.in_windows();
    if (!Scheduler::accepts(problem, arguments) || (problem.a2 && !Mainloop::kTakesSecondSegment))
      return cudaErrorInvalidValue;
    Params params{.problem = problem,
                  .scheduler = Scheduler::make_params(problem, arguments, queue.sm_count),
                  .output = kSwaps ? problem.output_extent().transposed() : problem.output_extent(),
                  .epilogue = kSwaps ? epilogue::transposed(epilogue) : epilogue};
    return start(params, params.scheduler.grid, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
    if constexpr (arch::kCompiled<Policy>.capability() >= Policy::Instruction::Architecture::kMinCapability) {
      arch::pdl_wait();
      const Scheduler scheduler(params.scheduler);
      for (auto work = scheduler.first(); scheduler.has(work);) {
        compute_tile(params, scheduler, work, shared);
        work = scheduler.next(work);
        if (scheduler.has(work)) __syncthreads();  // no warp still uses the stages
      }
    } else {
      __trap();
    }
  }

 private:
  static WARPGEMM_DEVICE void compute_tile(const Params& params, const Scheduler& scheduler,
                                           typename Scheduler::Work work, char* shared) {
    const Position tile = scheduler.origin(work);
    const int warp = arch::warp_id();
    const Mainloop mainloop(shared, warp);
    typename Mainloop::Accumulator acc{};
    typename Mainloop::RowSums row_sums;
    row_sums.begin_tile(params.problem, warp * 16, tile.column, Mainloop::Tile::kN);
    mainloop.multiply(acc, row_sums, params.problem, scheduler::operands_of(scheduler, work), scheduler.k_range(work));
    row_sums.store(params.problem, tile.moved(warp * 16, 0));

    if (Iterator::kScratchBytes > 0) __syncthreads();  // no warp still reads or fills the stages
    const Position origin = mainloop.warp_origin(tile);
    Io io(params.output, kSwaps ? origin.transposed() : origin);
    decltype(auto) converted = warp::converted<AccOf<Element>>(acc);
    epilogue::apply_in_loop<Iterator>(epilogue_of_tile(params.epilogue, scheduler, work), converted, io,
                                      shared + warp * Iterator::kScratchBytes);
  }
};

// The usual composition. mainloop/multistage.cuh says what a Config and a Policy give.
template <class Config, class Policy, Major MajorA, Major MajorB, class Epilogue,
          class Mainloop = mainloop::Multistage<Config, Policy, MajorA, MajorB, Epilogue::kAccumulators>>
using SingleTileMultistageKernel = MultistageKernel<Mainloop, scheduler::SingleTile<Mainloop>, Epilogue>;

}  // namespace warpgemm::kernel
