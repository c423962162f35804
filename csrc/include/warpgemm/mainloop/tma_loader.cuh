// The Hopper main loop's loaders, which fill a stage in shared memory by TMA.
#pragma once

#include <algorithm>
#include <climits>
#include <concepts>

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::mainloop {

// A stage's loader is encoded on the host, travels in the kernel's parameters, and is called by one thread.
template <class Type>
concept StageLoader = requires(Type loader, const Problem& problem, OperandOrigins tile, int k_tile, int rank,
                               arch::SharedAddress stage, arch::Mbarrier full) {
  { Type::kBytes } -> std::convertible_to<int>;
  { Type::kTileK } -> std::convertible_to<int>;
  { loader.encode(problem, /*evicts_b_first=*/true) } -> std::same_as<cudaError_t>;
  { loader.arriving_bytes(tile) } -> std::same_as<int>;
  loader.load(stage, tile, k_tile, rank, full);
  loader.prefetch_maps();
  loader.prefetch_a(tile, k_tile, rank);  // these two prefetch a k-tile into L2
  loader.prefetch_b(tile, k_tile, rank);
};

// One operand's tile. `MulticastSize` blocks, which are the whole cluster if more than one, need the same tile. Each
// fetches its share of the lines of every panel and multicasts it to all, so the tile leaves L2 once.
template <class Layout, int MulticastSize>
struct TmaLoader {
  static constexpr int kBoxLines = Layout::kPanelLines / MulticastSize;
  static_assert(kBoxLines % 8 == 0, "a box starts on a swizzle period");
  static_assert(kBoxLines <= 256, "TMA's largest box");

  static cudaError_t encode(CUtensorMap& map, const Matrix& operand, Extent extent, int lines = kBoxLines) {
    if (!operand) return cudaSuccess;
    const arch::TmaBox box{
        .rows = lines, .columns = Layout::kLineElements, .rounds_to_tf32 = operand.type == DataType::Float32};
    if (Layout::kMajor == Major::K) return arch::encode_tensor_map(map, operand, extent, box);
    return arch::encode_tensor_map(map, operand.transposed(), extent.transposed(), box);
  }

  // By one thread. `tile` is the batch, first row and first k; `rank` is the block's rank in its cluster.
  static WARPGEMM_DEVICE void load(arch::SharedAddress to, const CUtensorMap& from, Position tile, int rank,
                                   arch::Mbarrier barrier, bool evicts_first) {
    each_box(tile, rank, [&](int offset, Position box) {
      arch::tma_load(to + offset, from, box, barrier, evicts_first, MulticastSize > 1 ? (1 << MulticastSize) - 1 : 0);
    });
  }

  static WARPGEMM_DEVICE void prefetch(const CUtensorMap& from, Position tile, int rank) {
    each_box(tile, rank, [&](int /*offset*/, Position box) { arch::tma_prefetch(from, box); });
  }

 private:
  template <class Use>
  static WARPGEMM_DEVICE void each_box(Position tile, int rank, Use use) {
    const int line = MulticastSize > 1 ? rank * kBoxLines : 0;
    const Position first = Layout::kMajor == Major::K ? tile : Position{tile.batch, tile.column, tile.row};
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      use(panel * Layout::kPanelBytes + line * Layout::kLineBytes, first.moved(line, panel * Layout::kLineElements));
    }
  }
};

// A's tile. TMA takes six cycles to fill a line with zeros, which makes a nearly empty tile the slowest. So, where it
// can, the last tile has a box of only its own rows. The others keep what they held, and their results are never
// stored.
template <class Layout, class Cluster, int Matrices>
class RowLoader {
  using Loader = TmaLoader<Layout, Cluster::kN>;
  static constexpr bool kShortensEdge = Layout::kMajor == Major::K && Cluster::kM * Cluster::kN == 1;

 public:
  // A group's tiles may begin at any row.
  cudaError_t encode(int matrix, const Matrix& a, Extent extent, const Groups& groups) {
    const int edge_rows = kShortensEdge && !groups ? extent.rows % Layout::kRows : 0;
    edge_row_ = extent.rows - edge_rows;
    edge_bytes_ = edge_rows * Layout::kLineBytes;
    const cudaError_t error = edge_row_ > 0 ? Loader::encode(maps_[matrix][0], a, extent) : cudaSuccess;
    if (error != cudaSuccess || edge_rows == 0) return error;
    return Loader::encode(maps_[matrix][kShortensEdge], a, extent, edge_rows);
  }

  WARPGEMM_DEVICE int arriving_bytes(Position tile) const { return is_edge(tile) ? edge_bytes_ : Layout::kBytes; }
  WARPGEMM_DEVICE void prefetch_maps() const {
    for (const CUtensorMap& map : maps_[0]) arch::prefetch_tensor_map(map);
  }

  // `tile` gives the matrix of the batch and the first row.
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

// Which of several ranges a coordinate lies in, given where each but the first starts, and how far in it lies.
struct Place {
  int index = 0, offset;

  template <int Count>
  WARPGEMM_DEVICE Place(const int (&starts)[Count], int coordinate) : offset(coordinate) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      index = coordinate >= starts[i] ? i + 1 : index;
      offset = coordinate >= starts[i] ? coordinate - starts[i] : offset;
    }
  }
};

// A stage is A's tile, then B's, `Repeats` times over along K. With two `Weights`, half of B's rows come from b and
// half from b2, so that one thread holds both accumulators of an output. The k-tiles run through segments: the K of a
// and b, then that of a2 and b2, and then that of each term.
template <class LayoutA, class LayoutB, int Repeats, class Cluster, int Weights, bool LoadsA = true>
class DenseStageLoader {
  using PartB = OperandLayout<LayoutB::kRows / Weights, LayoutB::kMajor, LayoutB::kElementBytes>;
  using LoaderB = TmaLoader<PartB, Cluster::kM>;
  static constexpr int kMaps = LayoutA::kMajor == Major::K ? Problem::kMostMatrices : 2, kSegments = kMaps / Weights;

 public:
  static constexpr bool kTakesTerms = kMaps == Problem::kMostMatrices;  // a weight's gradient has none
  static constexpr bool kTakesStack = kTakesTerms && Weights == 1;
  static constexpr int kRepeatBytes = LayoutA::kBytes + LayoutB::kBytes;
  static constexpr int kBytes = Repeats * kRepeatBytes, kTileK = Repeats * LayoutA::kTileK;

  cudaError_t encode(const Problem& problem, bool evicts_b_first) {
    // Without a K, the operands' addresses and strides may be anything.
    if (problem.k == 0) return problem.has_terms_or_stack() ? cudaErrorInvalidValue : cudaSuccess;
    const WeightStack& stack = problem.stack;
    if (stack && (Weights == 2 || WeightStack::kRowStep % LayoutB::kRows != 0)) return cudaErrorInvalidValue;
    evicts_b_first_ = evicts_b_first;
    for (auto& start : segment_starts_) start = INT_MAX;
    for (int i = 1; i < WeightStack::kWeights; ++i) stack_starts_[i - 1] = stack.start(i);
    stacked_maps_ = stack ? WeightStack::kWeights - 1 : 0;

    cudaError_t error = cudaSuccess;
    int segments = 0, maps = 0, k_tiles = 0;
    const auto add_b = [&](const Matrix& b, int rows, int k) {
      if (error != cudaSuccess) return;
      error = maps == kMaps ? cudaErrorInvalidValue : LoaderB::encode(b_[maps++], b, {problem.batch, rows, k});
    };
    const auto add_segment = [&](const Term& term, int rows_of_b) {
      add_b(term.b, rows_of_b, term.k);
      if (Weights == 2) add_b(term.b2, rows_of_b, term.k);
      if (error != cudaSuccess) return;
      if (segments > 0) segment_starts_[segments - 1] = k_tiles;
      if (LoadsA) error = a_.encode(segments++, term.a, {problem.batch, problem.m, term.k}, problem.groups);
      k_tiles += ceil_div(term.k, kTileK);
    };
    add_segment({problem.a, problem.b, problem.b2, problem.k}, stack ? stack.rows[0] : problem.n);
    for (int i = 0; i < stacked_maps_; ++i) add_b(stack.below[i], stack.rows[i + 1], problem.k);
    if (problem.a2) add_segment({.a = problem.a2, .b = problem.b2, .k = problem.k}, problem.n);
    for (const Term& term : problem.terms) {
      if (term.k > 0) add_segment(term, problem.n);
    }
    return error;
  }

  WARPGEMM_DEVICE int arriving_bytes(OperandOrigins tile) const {
    return Repeats * ((LoadsA ? a_.arriving_bytes(tile.a) : 0) + LayoutB::kBytes);
  }

  WARPGEMM_DEVICE void prefetch_maps() const {
    if (LoadsA) a_.prefetch_maps();
    arch::prefetch_tensor_map(b_[0]);
  }

  WARPGEMM_DEVICE void load(arch::SharedAddress stage, OperandOrigins tile, int k_tile, int rank,
                            arch::Mbarrier full) const {
    each_repeat(tile, k_tile, [&](int repeat, int segment, int map, Position of_b) {
      const arch::SharedAddress a = stage + repeat * kRepeatBytes;
      if (LoadsA) a_.load(a, segment, tile.a, of_b.column, rank, full);
#pragma unroll
      for (int part = 0; part < Weights; ++part)
        LoaderB::load(a + LayoutA::kBytes + part * PartB::kBytes, b_[map + part], of_b, rank, full, evicts_b_first_);
    });
  }

  WARPGEMM_DEVICE void prefetch_a(OperandOrigins tile, int k_tile, int rank) const {
    each_repeat(tile, k_tile, [&](int /*repeat*/, int segment, int /*map*/, Position of_b) {
      a_.prefetch(segment, tile.a, of_b.column, rank);
    });
  }

  WARPGEMM_DEVICE void prefetch_b(OperandOrigins tile, int k_tile, int rank) const {
    each_repeat(tile, k_tile, [&](int /*repeat*/, int /*segment*/, int map, Position of_b) {
#pragma unroll
      for (int part = 0; part < Weights; ++part) LoaderB::prefetch(b_[map + part], of_b, rank);
    });
  }

 private:
  // Calls `use(repeat, segment, the index of B's first map, B's position in that map)`.
  template <class Use>
  WARPGEMM_DEVICE void each_repeat(OperandOrigins tile, int k_tile, Use use) const {
    const Place segment(segment_starts_, k_tile), weight(stack_starts_, tile.b.row);
    const bool is_stacked = kTakesStack && segment.index == 0;
    const int map = is_stacked ? weight.index : segment.index * Weights + (kTakesTerms ? stacked_maps_ : 0);
    const Position of_b{tile.b.batch, is_stacked ? weight.offset : tile.b.row, tile.b.column + segment.offset * kTileK};
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat)
      use(repeat, segment.index, map, of_b.moved(0, repeat * LayoutA::kTileK));
  }

  RowLoader<LayoutA, Cluster, kSegments> a_;
  CUtensorMap b_[kMaps];
  int segment_starts_[kSegments - 1];            // in k-tiles
  int stack_starts_[WeightStack::kWeights - 1];  // in rows of B
  int stacked_maps_;                             // that lie between the first segment's and the second's
  bool evicts_b_first_;
};

// The same for a packed B: `Repeats` tiles of A, then B's one. Each block fetches all of its metadata itself.
template <class LayoutA, class LayoutB, int Repeats, class Cluster>
class PackedStageLoader {
  static constexpr bool kHasMetadata = LayoutB::kWordBytes > 0;
  using LoaderB = TmaLoader<typename LayoutB::Values, Cluster::kM>;

 public:
  static constexpr int kBytes = Repeats * LayoutA::kBytes + LayoutB::kBytes, kTileK = LayoutB::kTileK;
  static constexpr bool kTakesStack = packed::has_zero_points(LayoutB::kPacking);
  static_assert(!packed::has_zero_points(LayoutB::kPacking) || kTileK % packed::kLargestGroup == 0);

  cudaError_t encode(const Problem& problem, bool evicts_b_first) {
    if (problem.k == 0) return cudaSuccess;
    evicts_b_first_ = evicts_b_first;
    groups_ = kHasMetadata ? kTileK / problem.group : 0;
    cudaError_t error = a_.encode(0, problem.a, problem.a_extent(), problem.groups);
    for (int i = 0; i < kWeights && error == cudaSuccess; ++i) {
      const Problem own = problem.stacked_weight(i);
      if (i > 0) stack_starts_[i - 1] = problem.stack.start(i);
      error = LoaderB::encode(values_[i], own.b, own.b_extent());
      if (kHasMetadata && own.b && error == cudaSuccess) {
        error = arch::encode_tensor_map(metadata_[i], own.metadata, own.metadata_extent(),
                                        {.rows = groups_, .columns = LayoutB::kRows, .is_swizzled = false});
      }
    }
    return error;
  }

  WARPGEMM_DEVICE int arriving_bytes(OperandOrigins tile) const {
    return Repeats * a_.arriving_bytes(tile.a) + LayoutB::word_offset(0, groups_);
  }

  WARPGEMM_DEVICE void prefetch_maps() const {
    a_.prefetch_maps();
    arch::prefetch_tensor_map(values_[0]);
    if (kHasMetadata) arch::prefetch_tensor_map(metadata_[0]);
  }

  WARPGEMM_DEVICE void load(arch::SharedAddress stage, OperandOrigins tile, int k_tile, int rank,
                            arch::Mbarrier full) const {
    const arch::SharedAddress b = stage + Repeats * LayoutA::kBytes;
    const Boxes boxes = boxes_of(tile, k_tile);
    LoaderB::load(b, values_[boxes.weight], boxes.values, rank, full, evicts_b_first_);
    if (kHasMetadata)
      arch::tma_load(b + LayoutB::word_offset(0, 0), metadata_[boxes.weight], boxes.metadata, full, evicts_b_first_);
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat)
      a_.load(stage + repeat * LayoutA::kBytes, 0, tile.a, k_tile * kTileK + repeat * LayoutA::kTileK, rank, full);
  }

  WARPGEMM_DEVICE void prefetch_a(OperandOrigins tile, int k_tile, int rank) const {
#pragma unroll
    for (int k = 0; k < kTileK; k += LayoutA::kTileK) a_.prefetch(0, tile.a, k_tile * kTileK + k, rank);
  }

  WARPGEMM_DEVICE void prefetch_b(OperandOrigins tile, int k_tile, int rank) const {
    const Boxes boxes = boxes_of(tile, k_tile);
    LoaderB::prefetch(values_[boxes.weight], boxes.values, rank);
    if (kHasMetadata) arch::tma_prefetch(metadata_[boxes.weight], boxes.metadata);
  }

 private:
  static constexpr int kWeights = kTakesStack ? WeightStack::kWeights : 1;

  struct Boxes {
    int weight;
    Position values, metadata;
  };

  WARPGEMM_DEVICE Boxes boxes_of(OperandOrigins tile, int k_tile) const {
    const Place weight(stack_starts_, tile.b.row);
    const int row = kTakesStack ? weight.offset : tile.b.row;
    return {.weight = kTakesStack ? weight.index : 0,
            .values = {tile.b.batch, row, tile.b.column + k_tile * LayoutB::Values::kTileK},
            .metadata = {tile.metadata, k_tile * groups_, row}};
  }

  RowLoader<LayoutA, Cluster, 1> a_;
  CUtensorMap values_[kWeights], metadata_[kWeights];
  int stack_starts_[WeightStack::kWeights - 1];  // in rows of B
  int groups_;                                   // in a k-tile
  bool evicts_b_first_;
};

}  // namespace warpgemm::mainloop
