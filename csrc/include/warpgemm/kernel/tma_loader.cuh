// Fills a stage in shared memory by TMA.
#pragma once

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::kernel {

// One operand's tile. `Sharers` blocks, the whole cluster if more than one, need the same one. Each fetches its share
// of the lines of every panel and multicasts it to all, so the tile leaves L2 once.
template <class Layout, int Sharers>
struct TmaLoader {
  static constexpr int kBoxLines = Layout::kPanelLines / Sharers;
  static_assert(kBoxLines % 8 == 0, "a box starts on a swizzle period");
  static_assert(kBoxLines <= 256, "TMA's largest box");

  static cudaError_t encode(CUtensorMap& map, const Matrix& operand, Extent extent, int lines = kBoxLines) {
    if (!operand) return cudaSuccess;
    if (Layout::kMajor == Major::K) return arch::encode_tensor_map(map, operand, extent, lines, Layout::kLineElements);
    return arch::encode_tensor_map(map, operand.transposed(), {extent.batch, extent.columns, extent.rows}, lines,
                                   Layout::kLineElements);
  }

  // By one thread. `tile` is the batch, first row and first k; `rank` is the block's place in its cluster.
  static WARPGEMM_DEVICE void load(arch::SharedAddress to, const CUtensorMap& from, Position tile, int rank,
                                   arch::Mbarrier barrier, bool is_read_once) {
    each_box(tile, rank,
             [&](int offset, Position box) { arch::tma_load<Sharers>(to + offset, from, box, barrier, is_read_once); });
  }

  static WARPGEMM_DEVICE void prefetch(const CUtensorMap& from, Position tile, int rank) {
    each_box(tile, rank, [&](int /*offset*/, Position box) { arch::tma_prefetch(from, box); });
  }

 private:
  template <class Use>
  static WARPGEMM_DEVICE void each_box(Position tile, int rank, Use use) {
    const int line = Sharers > 1 ? rank * kBoxLines : 0;
    const Position first = Layout::kMajor == Major::K ? tile : Position{tile.batch, tile.column, tile.row};
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      use(panel * Layout::kPanelBytes + line * Layout::kLineBytes, first.moved(line, panel * Layout::kLineElements));
    }
  }
};

// A stage is A's tile, then B's, `Repeats` times over along K. A gated tile has half of B's rows from the gate and half
// from the up weight, so that one thread comes to hold both sums of an output. Steps run through the K of a and b, then
// through that of a2 and b2.
template <class LayoutA, class LayoutB, int Repeats, class Cluster, Fusion Kind>
class StageLoader {
  static constexpr int kParts = kSumsPerOutput<Kind>;
  using PartB = OperandLayout<LayoutB::kRows / kParts, LayoutB::kMajor, LayoutB::kElementBytes>;
  using LoaderA = TmaLoader<LayoutA, Cluster::kN>;
  using LoaderB = TmaLoader<PartB, Cluster::kM>;

  // TMA takes six cycles to fill a line with zeros, which makes a nearly empty tile the slowest. So the last tile of A
  // has a box of only its own rows. The others keep what they held, and their sums are never stored.
  static constexpr bool kShortensEdge = LayoutA::kMajor == Major::K && Cluster::kM * Cluster::kN == 1;

 public:
  static constexpr int kRepeatBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kBytes = Repeats * kRepeatBytes, kDepth = Repeats * LayoutA::kDepth;

  cudaError_t encode(const Gemm& gemm, bool reads_b_once) {
    steps_each_ = ceil_div(gemm.k, kDepth);
    if (steps_each_ == 0) return cudaSuccess;  // and the operands' addresses and strides may be anything
    reads_b_once_ = reads_b_once;
    const int edge_rows = kShortensEdge ? gemm.m % LayoutA::kRows : 0;
    edge_row_ = gemm.m - edge_rows;
    edge_bytes_ = kBytes - Repeats * (LayoutA::kRows - edge_rows) * LayoutA::kLineBytes;

    const Matrix* const pairs[2][2] = {{&gemm.a, &gemm.b}, {&gemm.a2, &gemm.b2}};
    for (int pair = 0; pair < 2; ++pair) {
      const Matrix& a = *pairs[pair][0];
      cudaError_t error = LoaderB::encode(b_[pair], *pairs[pair][1], gemm.b_extent());
      if (error == cudaSuccess && edge_row_ > 0) error = LoaderA::encode(a_[pair][0], a, gemm.a_extent());
      if (error == cudaSuccess && edge_rows > 0)
        error = LoaderA::encode(a_[pair][kShortensEdge], a, gemm.a_extent(), edge_rows);
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  }

  WARPGEMM_DEVICE int arriving_bytes(Position tile) const { return is_edge(tile) ? edge_bytes_ : kBytes; }

  WARPGEMM_DEVICE void prefetch_maps(Position tile) const {
    arch::prefetch_tensor_map(a_[0][is_edge(tile)]);
    arch::prefetch_tensor_map(b_[0]);
  }

  // By one thread. `tile` is a place in the output.
  WARPGEMM_DEVICE void load(arch::SharedAddress stage, Position tile, int step, int rank, arch::Mbarrier full) const {
    each_repeat(step, [&](int repeat, int pair, int k) {
      const arch::SharedAddress a = stage + repeat * kRepeatBytes;
      LoaderA::load(a, a_[pair][is_edge(tile)], {tile.batch, tile.row, k}, rank, full, false);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        LoaderB::load(a + LayoutA::kBytes + part * PartB::kBytes, b_[pair + part], {tile.batch, tile.column, k}, rank,
                      full, reads_b_once_);
      }
    });
  }

  // As far as L2.
  WARPGEMM_DEVICE void prefetch_a(Position tile, int step, int rank) const {
    each_repeat(step, [&](int /*repeat*/, int pair, int k) {
      LoaderA::prefetch(a_[pair][is_edge(tile)], {tile.batch, tile.row, k}, rank);
    });
  }

  WARPGEMM_DEVICE void prefetch_b(Position tile, int step, int rank) const {
    each_repeat(step, [&](int /*repeat*/, int pair, int k) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) LoaderB::prefetch(b_[pair + part], {tile.batch, tile.column, k}, rank);
    });
  }

 private:
  WARPGEMM_DEVICE bool is_edge(Position tile) const { return kShortensEdge && tile.row == edge_row_; }

  template <class Use>
  WARPGEMM_DEVICE void each_repeat(int step, Use use) const {
    const int pair = Kind == Fusion::Linear && step >= steps_each_ ? 1 : 0;
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat)
      use(repeat, pair, (step - pair * steps_each_) * kDepth + repeat * LayoutA::kDepth);
  }

  CUtensorMap a_[2][kShortensEdge ? 2 : 1], b_[2];
  int steps_each_, edge_row_, edge_bytes_;
  bool reads_b_once_;
};

}  // namespace warpgemm::kernel
