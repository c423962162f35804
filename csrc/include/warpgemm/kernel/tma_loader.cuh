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
    const arch::TmaBox box{
        .rows = lines, .columns = Layout::kLineElements, .rounds_to_tf32 = operand.type == DataType::Float32};
    if (Layout::kMajor == Major::K) return arch::encode_tensor_map(map, operand, extent, box);
    return arch::encode_tensor_map(map, operand.transposed(), {extent.batch, extent.columns, extent.rows}, box);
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

// A's tile. TMA takes six cycles to fill a line with zeros, which makes a nearly empty tile the slowest. So, where it
// can, the last tile has a box of only its own rows. The others keep what they held, and their sums are never stored.
template <class Layout, class Cluster, int Matrices>
class RowLoader {
  using Loader = TmaLoader<Layout, Cluster::kN>;
  static constexpr bool kShortensEdge = Layout::kMajor == Major::K && Cluster::kM * Cluster::kN == 1;

 public:
  cudaError_t encode(int matrix, const Matrix& a, Extent extent) {
    const int edge_rows = kShortensEdge ? extent.rows % Layout::kRows : 0;
    edge_row_ = extent.rows - edge_rows;
    edge_bytes_ = edge_rows * Layout::kLineBytes;
    const cudaError_t error = edge_row_ > 0 ? Loader::encode(maps_[matrix][0], a, extent) : cudaSuccess;
    if (error != cudaSuccess || edge_rows == 0) return error;
    return Loader::encode(maps_[matrix][kShortensEdge], a, extent, edge_rows);
  }

  WARPGEMM_DEVICE int arriving_bytes(Position tile) const { return is_edge(tile) ? edge_bytes_ : Layout::kBytes; }
  WARPGEMM_DEVICE void prefetch_map(Position tile) const { arch::prefetch_tensor_map(maps_[0][is_edge(tile)]); }

  // `tile` is a place in the output.
  WARPGEMM_DEVICE void load(arch::SharedAddress to, int matrix, Position tile, int k, int rank,
                            arch::Mbarrier full) const {
    Loader::load(to, maps_[matrix][is_edge(tile)], {tile.batch, tile.row, k}, rank, full, false);
  }

  WARPGEMM_DEVICE void prefetch(int matrix, Position tile, int k, int rank) const {
    Loader::prefetch(maps_[matrix][is_edge(tile)], {tile.batch, tile.row, k}, rank);
  }

 private:
  WARPGEMM_DEVICE bool is_edge(Position tile) const { return kShortensEdge && tile.row == edge_row_; }

  CUtensorMap maps_[Matrices][kShortensEdge ? 2 : 1];
  int edge_row_, edge_bytes_;
};

// A stage is A's tile, then B's, `Repeats` times over along K. A gated tile has half of B's rows from the gate and half
// from the up weight, so that one thread comes to hold both sums of an output. Steps run through the K of a and b, then
// through that of a2 and b2.
template <class LayoutA, class LayoutB, int Repeats, class Cluster, Fusion Kind>
class StageLoader {
  static constexpr int kParts = kSumsPerOutput<Kind>;
  using PartB = OperandLayout<LayoutB::kRows / kParts, LayoutB::kMajor, LayoutB::kElementBytes>;
  using LoaderB = TmaLoader<PartB, Cluster::kM>;

 public:
  static constexpr int kRepeatBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kBytes = Repeats * kRepeatBytes, kDepth = Repeats * LayoutA::kDepth;

  cudaError_t encode(const Gemm& gemm, bool reads_b_once) {
    steps_each_ = ceil_div(gemm.k, kDepth);
    if (steps_each_ == 0) return cudaSuccess;  // and the operands' addresses and strides may be anything
    reads_b_once_ = reads_b_once;
    const Matrix* const pairs[2][2] = {{&gemm.a, &gemm.b}, {&gemm.a2, &gemm.b2}};
    for (int pair = 0; pair < 2; ++pair) {
      cudaError_t error = LoaderB::encode(b_[pair], *pairs[pair][1], gemm.b_extent());
      if (error == cudaSuccess) error = a_.encode(pair, *pairs[pair][0], gemm.a_extent());
      if (error != cudaSuccess) return error;
    }
    return cudaSuccess;
  }

  WARPGEMM_DEVICE int arriving_bytes(Position tile) const {
    return Repeats * (a_.arriving_bytes(tile) + LayoutB::kBytes);
  }

  WARPGEMM_DEVICE void prefetch_maps(Position tile) const {
    a_.prefetch_map(tile);
    arch::prefetch_tensor_map(b_[0]);
  }

  // By one thread. `tile` is a place in the output.
  WARPGEMM_DEVICE void load(arch::SharedAddress stage, Position tile, int step, int rank, arch::Mbarrier full) const {
    each_repeat(step, [&](int repeat, int pair, int k) {
      const arch::SharedAddress a = stage + repeat * kRepeatBytes;
      a_.load(a, pair, tile, k, rank, full);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        LoaderB::load(a + LayoutA::kBytes + part * PartB::kBytes, b_[pair + part], {tile.batch, tile.column, k}, rank,
                      full, reads_b_once_);
      }
    });
  }

  // As far as L2.
  WARPGEMM_DEVICE void prefetch_a(Position tile, int step, int rank) const {
    each_repeat(step, [&](int /*repeat*/, int pair, int k) { a_.prefetch(pair, tile, k, rank); });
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

  RowLoader<LayoutA, Cluster, 2> a_;
  CUtensorMap b_[2];
  int steps_each_;
  bool reads_b_once_;
};

// The same for a packed B: `Repeats` tiles of A, then B's one. Each block fetches all of its metadata itself.
template <class LayoutA, class LayoutB, int Repeats, class Cluster>
class PackedStageLoader {
  static constexpr bool kHasMetadata = LayoutB::kWordBytes > 0;
  using LoaderB = TmaLoader<typename LayoutB::Values, Cluster::kM>;

 public:
  static constexpr int kBytes = Repeats * LayoutA::kBytes + LayoutB::kBytes, kDepth = LayoutB::kDepth;
  static_assert(LayoutB::kPacking != Packing::Int4 || kDepth % packed::kLargestGroup == 0);

  cudaError_t encode(const Gemm& gemm, bool reads_b_once) {
    if (gemm.k == 0) return cudaSuccess;
    reads_b_once_ = reads_b_once;
    if (const cudaError_t error = a_.encode(0, gemm.a, gemm.a_extent())) return error;
    if (const cudaError_t error = LoaderB::encode(values_, gemm.b, gemm.b_extent())) return error;
    groups_ = kHasMetadata ? kDepth / gemm.group : 0;
    if (!kHasMetadata) return cudaSuccess;
    return arch::encode_tensor_map(metadata_, gemm.metadata, gemm.metadata_extent(),
                                   {.rows = groups_, .columns = LayoutB::kRows, .is_swizzled = false});
  }

  WARPGEMM_DEVICE int arriving_bytes(Position tile) const {
    return Repeats * a_.arriving_bytes(tile) + LayoutB::word_offset(0, groups_);
  }

  WARPGEMM_DEVICE void prefetch_maps(Position tile) const {
    a_.prefetch_map(tile);
    arch::prefetch_tensor_map(values_);
    if (kHasMetadata) arch::prefetch_tensor_map(metadata_);
  }

  WARPGEMM_DEVICE void load(arch::SharedAddress stage, Position tile, int step, int rank, arch::Mbarrier full) const {
    const arch::SharedAddress b = stage + Repeats * LayoutA::kBytes;
    LoaderB::load(b, values_, values_box(tile, step), rank, full, reads_b_once_);
    if (kHasMetadata)
      arch::tma_load(b + LayoutB::word_offset(0, 0), metadata_, metadata_box(tile, step), full, reads_b_once_);
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat)
      a_.load(stage + repeat * LayoutA::kBytes, 0, tile, step * kDepth + repeat * LayoutA::kDepth, rank, full);
  }

  WARPGEMM_DEVICE void prefetch_a(Position tile, int step, int rank) const {
#pragma unroll
    for (int k = 0; k < kDepth; k += LayoutA::kDepth) a_.prefetch(0, tile, step * kDepth + k, rank);
  }

  WARPGEMM_DEVICE void prefetch_b(Position tile, int step, int rank) const {
    LoaderB::prefetch(values_, values_box(tile, step), rank);
    if (kHasMetadata) arch::tma_prefetch(metadata_, metadata_box(tile, step));
  }

 private:
  static WARPGEMM_DEVICE Position values_box(Position tile, int step) {
    return {tile.batch, tile.column, step * LayoutB::Values::kDepth};
  }
  WARPGEMM_DEVICE Position metadata_box(Position tile, int step) const { return {0, step * groups_, tile.column}; }

  RowLoader<LayoutA, Cluster, 1> a_;
  CUtensorMap values_, metadata_;
  int groups_;  // in a step
  bool reads_b_once_;
};

}  // namespace warpgemm::kernel
