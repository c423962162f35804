// Fills a stage in shared memory by TMA.
#pragma once

#include <algorithm>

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

 public:
  static constexpr int kRepeatBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kBytes = Repeats * kRepeatBytes, kDepth = Repeats * LayoutA::kDepth;

  cudaError_t encode(const Gemm& gemm, bool reads_b_once) {
    steps_each_ = ceil_div(gemm.k, kDepth);
    if (steps_each_ == 0) return cudaSuccess;  // and the operands' addresses and strides may be anything
    reads_b_once_ = reads_b_once;

    // TMA is slow to fill in zeros. Rows past the end of a short A stay as they are, since their sums are never stored.
    const bool can_shorten = LayoutA::kMajor == Major::K && Cluster::kN == 1;
    const int lines = can_shorten ? std::min(gemm.m, LayoutA::kRows) : LoaderA::kBoxLines;
    arriving_bytes_ = kBytes - Repeats * (LoaderA::kBoxLines - lines) * LayoutA::kLineBytes;
    if (const cudaError_t error = LoaderA::encode(a_[0], gemm.a, gemm.a_extent(), lines)) return error;
    if (const cudaError_t error = LoaderB::encode(b_[0], gemm.b, gemm.b_extent())) return error;
    if (const cudaError_t error = LoaderA::encode(a_[1], gemm.a2, gemm.a_extent(), lines)) return error;
    return LoaderB::encode(b_[1], gemm.b2, gemm.b_extent());
  }

  WARPGEMM_DEVICE int arriving_bytes() const { return arriving_bytes_; }

  WARPGEMM_DEVICE void prefetch_maps() const {
    arch::prefetch_tensor_map(a_[0]);
    arch::prefetch_tensor_map(b_[0]);
  }

  // By one thread. `tile` is a place in the output.
  WARPGEMM_DEVICE void load(arch::SharedAddress stage, Position tile, int step, int rank, arch::Mbarrier full) const {
    each_repeat(step, [&](int repeat, int pair, int k) {
      const arch::SharedAddress a = stage + repeat * kRepeatBytes;
      LoaderA::load(a, a_[pair], {tile.batch, tile.row, k}, rank, full, false);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        LoaderB::load(a + LayoutA::kBytes + part * PartB::kBytes, b_[pair + part], {tile.batch, tile.column, k}, rank,
                      full, reads_b_once_);
      }
    });
  }

  // As far as L2.
  WARPGEMM_DEVICE void prefetch_a(Position tile, int step, int rank) const {
    each_repeat(step,
                [&](int /*repeat*/, int pair, int k) { LoaderA::prefetch(a_[pair], {tile.batch, tile.row, k}, rank); });
  }

  WARPGEMM_DEVICE void prefetch_b(Position tile, int step, int rank) const {
    each_repeat(step, [&](int /*repeat*/, int pair, int k) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) LoaderB::prefetch(b_[pair + part], {tile.batch, tile.column, k}, rank);
    });
  }

 private:
  template <class Use>
  WARPGEMM_DEVICE void each_repeat(int step, Use use) const {
    const int pair = Kind == Fusion::Linear && step >= steps_each_ ? 1 : 0;
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat)
      use(repeat, pair, (step - pair * steps_each_) * kDepth + repeat * LayoutA::kDepth);
  }

  CUtensorMap a_[2], b_[2];
  int steps_each_, arriving_bytes_;
  bool reads_b_once_;
};

}  // namespace warpgemm::kernel
