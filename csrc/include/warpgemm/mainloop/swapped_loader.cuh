// Loads the stages of mainloop/hopper_swapped.cuh by TMA, for a tile and a cluster that are chosen at launch.
#pragma once

#include <bit>

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::mainloop {

inline constexpr int kLineBytes = 128, kPanelLines = 64, kPanelBytes = kPanelLines * kLineBytes;

// A block's share of one operand's k-tile, which consists of up to `MostPanels` panels of lines. Each of the blocks
// that need the tile fetches a slice of every panel, and multicasts it. With two `Maps`, the panels come from each in
// turn.
template <Major Layout, int MostPanels, int Maps = 1>
struct PanelSlices {
  const CUtensorMap* maps;
  Position box;  // of the first panel, as TMA counts
  int offset_bytes, panels, ranks;
  int panel_rows = kPanelLines;  // or half as many, with lines half as long: see OperandLayout

  // `tile` is the batch, first row and first k.
  static WARPGEMM_DEVICE Position box_of(Position tile, int line) {
    return (Layout == Major::K ? tile : tile.transposed()).moved(line, 0);
  }

  WARPGEMM_DEVICE void advance() { (Layout == Major::K ? box.column : box.row) += kPanelLines; }

  WARPGEMM_DEVICE void each_box(auto use) const {
#pragma unroll
    for (int panel = 0; panel < MostPanels; ++panel) {
      const int rows = panel / Maps * panel_rows;
      if (panel < panels)
        use(offset_bytes + panel * panel_rows * kLineBytes, maps[panel % Maps],
            Layout == Major::K ? box.moved(rows, 0) : box.moved(0, rows));
    }
  }

  WARPGEMM_DEVICE void load(arch::SharedAddress stage, arch::Mbarrier full, bool evicts_first) const {
    each_box([&](int offset, const CUtensorMap& map, Position at) {
      arch::tma_load(stage + offset, map, at, full, evicts_first, ranks);
    });
  }

  WARPGEMM_DEVICE void prefetch() const {
    each_box([](int /*offset*/, const CUtensorMap& map, Position at) { arch::tma_prefetch(map, at); });
  }
};

// A stage is `Panels` panels of 64 rows of B, and then A's rows. With two `Weights`, the panels come from b and b2 in
// turn. With one, the k-tiles run through the K of a and b, and then through that of a2 and b2.
template <Major MajorA, Major MajorB, int Panels, int Weights>
class SwappedStageLoader {
  using SlicesA = PanelSlices<MajorA, MajorA == Major::K ? 1 : 7>;  // K-major rows make one panel of any length
  using SlicesB = PanelSlices<MajorB, Panels, Weights>;

  // The boxes that a block loads for one k-tile.
  struct Boxes {
    SlicesA a;
    SlicesB b;
    int bytes;  // that arrive from the whole cluster
    bool evicts_b_first;

    WARPGEMM_DEVICE void load(arch::SharedAddress stage, arch::Mbarrier full) const {
      b.load(stage, full, evicts_b_first);
      a.load(stage, full, false);
    }
    WARPGEMM_DEVICE void advance() { a.advance(), b.advance(); }
  };

 public:
  static constexpr int kTileK = 64;

  RuntimeTile shape;
  int stages;

  cudaError_t encode(const Problem& problem, bool evicts_b_first, RuntimeTile tile, int pipeline_bytes) {
    const int lines_of_a = tile.lines_of_a(MajorA);
    shape = tile;
    stages = tile.stages(pipeline_bytes, MajorA, Panels * kPanelLines);
    bytes_ = (lines_of_a + Panels * kPanelLines) * kLineBytes;
    evicts_b_first_ = evicts_b_first;
    slice_lines_a_ = (MajorA == Major::K ? lines_of_a : kPanelLines) / tile.cluster_n;
    slice_lines_b_ = kPanelLines / tile.cluster_m;
    ranks_b_ = tile.cluster_m > 1 ? (1 << tile.cluster_m) - 1 : 0;
    ranks_a_ = tile.cluster_n > 1 ? ((1 << tile.cluster_size()) - 1) / ((1 << tile.cluster_m) - 1)
                                  : 0;  // every cluster_m-th bit
    rank_shift_ = std::countr_zero(static_cast<unsigned>(tile.cluster_m));
    columns_ = problem.n;
    segment_k_tiles_ = ceil_div(problem.k, kTileK);
    if (segment_k_tiles_ == 0) return cudaSuccess;  // and the operands' addresses and strides may be anything

    for (int i = 0; i < 2; ++i) {
      cudaError_t error =
          encode(a_[i], i == 0 ? problem.a : problem.a2, problem.a_extent(), MajorA, slice_lines_a_, panel_rows_a());
      if (error == cudaSuccess)
        error = encode(b_[i], i == 0 ? problem.b : problem.b2, problem.b_extent(), MajorB, slice_lines_b_, kPanelLines);
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  }

  WARPGEMM_DEVICE int bytes() const { return bytes_; }

  // Calls `use(the first k-tile's Boxes, number of k-tiles)` for the part of the range in each pair of operands.
  WARPGEMM_DEVICE void each_segment(OperandOrigins tile, scheduler::KRange k, int rank, auto use) const {
#pragma unroll 1
    while (k.count > 0) {
      const int count = k.first < segment_k_tiles_ ? min(k.count, segment_k_tiles_ - k.first) : k.count;
      const SlicesA a = slices_of_a(tile, k.first, rank);
      const SlicesB b = slices_of_b(tile, k.first, rank);
      const int bytes = arch::pinned(bytes_ - (Panels - b.panels) * kPanelBytes);
      use(Boxes{a, b, bytes, evicts_b_first_}, count);
      k = {k.first + count, k.count - count};
    }
  }

  WARPGEMM_DEVICE void prefetch_maps() const {
    arch::prefetch_tensor_map(a_[0]);
    arch::prefetch_tensor_map(b_[0]);
  }
  WARPGEMM_DEVICE void prefetch_a(OperandOrigins tile, int k_tile, int rank) const {
    slices_of_a(tile, k_tile, rank).prefetch();
  }
  WARPGEMM_DEVICE void prefetch_b(OperandOrigins tile, int k_tile, int rank) const {
    slices_of_b(tile, k_tile, rank).prefetch();
  }

 private:
  static cudaError_t encode(CUtensorMap& map, const Matrix& operand, Extent extent, Major major, int lines,
                            int panel_rows) {
    if (!operand) return cudaSuccess;
    if (major == Major::K) return arch::encode_tensor_map(map, operand, extent, {lines, kTileK});
    return arch::encode_tensor_map(map, operand.transposed(), extent.transposed(), {lines, panel_rows});
  }

  WARPGEMM_HOST_DEVICE int panel_rows_a() const {
    return MajorA == Major::K || shape.rows % kPanelLines == 0 ? kPanelLines : kPanelLines / 2;
  }
  WARPGEMM_DEVICE int rank_m(int rank) const { return rank & (shape.cluster_m - 1); }
  WARPGEMM_DEVICE int segment(int k_tile) const { return Weights == 1 && k_tile >= segment_k_tiles_ ? 1 : 0; }
  WARPGEMM_DEVICE int first_k(int k_tile) const { return (k_tile - segment(k_tile) * segment_k_tiles_) * kTileK; }

  WARPGEMM_DEVICE SlicesA slices_of_a(OperandOrigins tile, int k_tile, int rank) const {
    const int line = (rank >> rank_shift_) * slice_lines_a_;
    return {.maps = &a_[segment(k_tile)],
            .box = SlicesA::box_of(tile.a.moved(0, first_k(k_tile)), line),
            .offset_bytes = Panels * kPanelBytes + line * 2 * panel_rows_a(),
            .panels = MajorA == Major::K ? 1 : shape.rows >> (panel_rows_a() == kPanelLines ? 6 : 5),
            .ranks = ranks_a_ << rank_m(rank),
            .panel_rows = panel_rows_a()};
  }

  // TMA is slow to fill in zeros, so a panel past B's edge is not loaded. Its results are never stored.
  WARPGEMM_DEVICE SlicesB slices_of_b(OperandOrigins tile, int k_tile, int rank) const {
    const int line = rank_m(rank) * slice_lines_b_;
    return {.maps = &b_[segment(k_tile)],
            .box = SlicesB::box_of(tile.b.moved(0, first_k(k_tile)), line),
            .offset_bytes = line * kLineBytes,
            .panels = min(max((columns_ - tile.b.row + kPanelLines - 1) >> 6, 0) * Weights, Panels),
            .ranks = ranks_b_ << (rank - rank_m(rank))};
  }

  int bytes_, slice_lines_a_, slice_lines_b_, ranks_a_, ranks_b_, rank_shift_, columns_, segment_k_tiles_;
  bool evicts_b_first_;
  CUtensorMap a_[2], b_[2];
};

}  // namespace warpgemm::mainloop
