// The multistage main loop, for SIMT, WMMA and mma.sync: a block computes one tile. Every warp both copies, several
// steps of K ahead, and multiplies, with the next slice's fragments loading while this one's are in use.
#pragma once

#include <type_traits>

#include "warpgemm/epilogue/epilogue.cuh"
#include "warpgemm/epilogue/shuffled_io.cuh"
#include "warpgemm/epilogue/wmma_walk.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/scheduler.h"
#include "warpgemm/kernel/tile_loader.cuh"
#include "warpgemm/warp/mma_sync_tile.cuh"
#include "warpgemm/warp/simt_tile.cuh"
#include "warpgemm/warp/wmma_tile.cuh"

namespace warpgemm::kernel {

// A Config gives:
//   Tile        a block's M x N; a stage holds 128 bytes of K
//   WarpTile    a warp's M x N
//   kStages     the number of stages in shared memory
//   kMinBlocks  the blocks that should fit an SM, which bounds each thread's registers
//   kGathers    whether operands are read element by element, with any strides, and not in vectors
// The Policy (warp::SimtPolicy, WmmaPolicy or MmaSyncPolicy) names the instruction, and with it the element type.
// `Activations` is epilogue::BuiltIn, or epilogue::Always with a functor of the user's own.
template <class Config, class Policy, Major MajorA, Major MajorB, class Activations = epilogue::BuiltIn>
class MultistageGemm {
  using Tile = typename Config::Tile;
  using WarpShape = typename Config::WarpTile;
  static constexpr int kStages = Config::kStages;
  static constexpr int kWarpRows = Tile::kM / WarpShape::kM, kWarpColumns = Tile::kN / WarpShape::kN;

  using Instruction = typename Policy::Instruction;
  using Element = typename Instruction::Element;
  using LayoutA = typename Policy::template Layout<Tile::kM, MajorA>;
  using LayoutB = typename Policy::template Layout<Tile::kN, MajorB>;
  using WarpTile = typename Policy::template Tile<WarpShape, LayoutA, LayoutB>;

  // Exact activations are long, so they get narrow pieces.
  static constexpr int kPieceColumns = kBytesOf<Element> > 2 ? 16 : WarpShape::kN;
  using Walk = std::conditional_t<Policy::kOpClass == OpClass::WmmaTensorOp,
                                  epilogue::WmmaWalk<WarpShape, typename Instruction::Shape, Element>,
                                  epilogue::StripWalk<typename WarpTile::Accumulator, kPieceColumns>>;
  using Io = epilogue::ShuffledIo<Element, Walk>;
  using Order = TileOrder<Tile>;
  static constexpr int kStageBytes = LayoutA::kBytes + LayoutB::kBytes;
  static_assert(kWarpRows % Policy::Distance::kM == 0 && kWarpColumns % Policy::Distance::kN == 0,
                "interleaved warps must fill the gaps that each leaves");
  static_assert(kStages >= 2 && WarpTile::kSlices % 2 == 0);
  static_assert(kWarpRows * kWarpColumns * Walk::kScratchBytes <= kStages * kStageBytes,
                "the epilogue reuses the stages");

 public:
  static constexpr int kThreads = kWarpRows * kWarpColumns * kWarpSize, kMinBlocks = Config::kMinBlocks;
  static constexpr int kDepth = LayoutA::kDepth;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  struct Parameters {
    Gemm gemm;
    Order order;
    Activations activations;
  };

  // Unless the kernel gathers, the operands must have vector rows along MajorA and MajorB.
  static cudaError_t launch(const Gemm& gemm, const Queue& queue, Activations activations = {}) {
    if (!Order::can_number(gemm.output_extent())) return cudaErrorInvalidValue;
    const Order order(gemm.output_extent(), kBandRows / Tile::kM);
    return kernel::launch<MultistageGemm>({gemm, order, activations}, {.blocks = order.count()}, queue);
  }

  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* shared) {
    if constexpr (arch::kCompiled<Policy>.capability() >= Instruction::Architecture::kMinCapability) {
      compute_tile(parameters, shared);
    } else {
      __trap();
    }
  }

 private:
  static WARPGEMM_DEVICE void compute_tile(const Parameters& parameters, char* shared) {
    const Gemm& gemm = parameters.gemm;
    const Position tile = parameters.order[blockIdx.x];
    const int warp = arch::warp_id();
    const Position own = WarpTile::origin(warp % kWarpRows, warp / kWarpRows);

    // With no K, the operands' addresses and strides may be anything.
    typename WarpTile::Accumulator sum{};
    if (gemm.k > 0) multiply(sum, gemm, tile, WarpTile(own.row, own.column, arch::lane_id()), shared);
    if (Walk::kScratchBytes > 0) __syncthreads();  // no warp still reads or fills the stages
    const Io io(gemm, tile.moved(own.row, own.column));
    epilogue::finish_looped<Walk>(sum, gemm, parameters.activations, io, shared + warp * Walk::kScratchBytes);
  }

  template <class Layout>
  using Loader = std::conditional_t<Config::kGathers, GatherLoader<Layout, kThreads>, VectorLoader<Layout, kThreads>>;

  // Loads run kStages - 1 steps ahead, also past the end of K, where they read nothing and write zeros. That keeps the
  // count of copies in flight constant.
  static WARPGEMM_DEVICE void multiply(typename WarpTile::Accumulator& sum, const Gemm& gemm, Position tile,
                                       const WarpTile& products, char* shared) {
    Loader<LayoutA> loader_a(gemm.a, {tile.batch, tile.row, 0}, gemm.m, gemm.k);
    Loader<LayoutB> loader_b(gemm.b, {tile.batch, tile.column, 0}, gemm.n, gemm.k);
    const auto wait_for_stage = [] {
      arch::wait_copies<kStages - 2>();
      __syncthreads();
    };
    typename WarpTile::Fragments fragments[2];
    const auto load_fragments = [&](int stage, int slice) {
      const char* a = shared + stage * kStageBytes;
      products.load(fragments[slice % 2], a, a + LayoutA::kBytes, slice);
    };

#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      loader_a.template load_next<false>(shared + stage * kStageBytes);
      loader_b.template load_next<false>(shared + stage * kStageBytes + LayoutA::kBytes);
      arch::commit_copies();
    }
    wait_for_stage();
    load_fragments(0, 0);

    int reading = 0, filling = kStages - 1;
    const auto step = [&](auto is_whole) {
#pragma unroll
      for (int slice = 0; slice < WarpTile::kSlices; ++slice) {
        if (slice == WarpTile::kSlices - 1) {
          // Past this barrier every warp holds the stage's last fragments, so the stage is free to be refilled.
          arch::commit_copies();
          wait_for_stage();
          filling = reading;
          reading = reading + 1 == kStages ? 0 : reading + 1;
        }
        load_fragments(reading, (slice + 1) % WarpTile::kSlices);
        char* const stage = shared + filling * kStageBytes;
        if (slice == 0) loader_a.template load_next<is_whole.value>(stage);
        if (slice == (WarpTile::kSlices > 2 ? 1 : 0))
          loader_b.template load_next<is_whole.value>(stage + LayoutA::kBytes);
        WarpTile::multiply(sum, fragments[slice % 2]);
      }
    };

    // A tile away from the edges needs no bounds checks, until its loads near the end of K.
    const bool is_interior = !Config::kGathers && tile.row + Tile::kM <= gemm.m && tile.column + Tile::kN <= gemm.n;
    const int whole_steps = is_interior ? max(gemm.k / kDepth - (kStages - 1), 0) : 0;
#pragma unroll 1
    for (int left = whole_steps; left > 0; --left) step(std::true_type{});
#pragma unroll 1
    for (int left = ceil_div(gemm.k, kDepth) - whole_steps; left > 0; --left) step(std::false_type{});
    arch::wait_copies<0>();  // nothing may still be writing the block's shared memory when it exits
  }
};

}  // namespace warpgemm::kernel
