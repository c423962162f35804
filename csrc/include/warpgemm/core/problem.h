// What a main loop multiplies, as a plain struct that the planner reads and the kernels take as an argument.
#pragma once

#include <algorithm>
#include <array>
#include <climits>

#include "warpgemm/core/groups.h"
#include "warpgemm/core/matrix.h"
#include "warpgemm/core/packing.h"

namespace warpgemm {

// One more product to add to a Problem's accumulator, with a K of its own: a b^T, and a b2^T for a second accumulator.
struct Term {
  Matrix a, b, b2;
  int k = 0;  // zero if there is no such term

  bool operator==(const Term&) const = default;
};

// Two or three weights that stand for one b, as if concatenated along N. Each begins at a multiple of kRowStep, and no
// tile lies in two.
struct WeightStack {
  static constexpr int kWeights = 3, kRowStep = 128;

  std::array<Matrix, kWeights - 1> below;  // the Problem's b is the first
  std::array<int, kWeights> rows{};
  std::array<Matrix, kWeights - 1> metadata;  // of those below, if they are packed

  bool operator==(const WeightStack&) const = default;
  explicit operator bool() const { return rows[0] > 0; }

  [[nodiscard]] int first_row(int weight) const {
    return weight == 0 ? 0 : first_row(weight - 1) + round_up(rows.at(weight - 1), kRowStep);
  }
  // For a loader: where each weight but the first begins, which for an absent one is never.
  [[nodiscard]] int start(int weight) const { return rows.at(weight) > 0 ? first_row(weight) : INT_MAX; }
  [[nodiscard]] int total_rows() const { return first_row(kWeights - 1) + rows.back(); }
};

// For each matrix of a batch, the accumulator is a b^T. A second pair of operands can be used in two ways:
//
//   a2 and b2   continue K, so that the accumulator is a b^T + a2 b2^T
//   b2 alone    gives a second accumulator, a b2^T, to an epilogue that takes two
struct Problem {
  int batch = 1, m = 0, n = 0, k = 0;
  Matrix a, b;  // m x k and n x k, of one type unless b is packed
  Matrix a2, b2;

  // Optional, m x 1: receives the sum of each row of a. Beside a weight's gradient, that is the bias's gradient.
  Matrix row_sums;

  // If b is packed, it holds the values, and `metadata` has a word for each row and each `group` columns.
  Packing packing = Packing::None;
  Matrix metadata;
  int group = 0;

  // For Float8Blocks, m x the blocks of K, column-major. `metadata` then has b's scales, a row for each block of its
  // rows.
  Matrix a_scales;

  // Optional, in device memory, for sizes that the host does not know. Tiles from row `*row_limit` on are skipped, and
  // K ends at `*k_limit`, which is a multiple of kLimitStep.
  const int *row_limit = nullptr, *k_limit = nullptr;
  static constexpr int kLimitStep = 128;

  // Optional, and only for mainloop/hopper.cuh, which can read kMostMatrices matrices as b in all. Beside a stack, each
  // term has one b, of n rows. Terms must be dense; a stack without terms may also be of integers with zero points.
  std::array<Term, 3> terms;
  WeightStack stack;
  static constexpr int kMostMatrices = 4;

  // Optional. The batch is then the groups, which share whichever matrices have the divided side.
  Groups groups;

  bool operator==(const Problem&) const = default;
  [[nodiscard]] bool has_terms_or_stack() const { return terms[0].k > 0 || stack; }
  [[nodiscard]] bool has_limits() const { return row_limit != nullptr || k_limit != nullptr; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE int k_segments() const { return a2 ? 2 : 1; }
  [[nodiscard]] int k_tiles(int tile_k) const {
    int tiles = k_segments() * ceil_div(k, tile_k);
    for (const Term& term : terms) tiles += ceil_div(term.k, tile_k);
    return tiles;
  }
  [[nodiscard]] Extent a_extent() const { return {batch, m, k}; }
  [[nodiscard]] Extent b_extent() const { return {batch, n, packed::value_count(packing, k)}; }
  [[nodiscard]] Extent metadata_extent() const {
    return {groups ? batch : 1, ceil_div(k, group), packed::word_count(packing, n)};
  }
  [[nodiscard]] Extent output_extent() const { return {batch, m, n}; }

  // The product with one weight of the stack, whose b is absent if there is no such weight.
  [[nodiscard]] Problem stacked_weight(int weight) const {
    Problem own = *this;
    own.n = stack ? stack.rows.at(weight) : n;
    if (weight == 0) return own;
    own.b = stack.below.at(weight - 1);
    own.metadata = stack.metadata.at(weight - 1);
    return own;
  }

  // For the planner: the batch that a grouped product would be if its groups were equal, and each were `slack` longer.
  [[nodiscard]] Problem as_batch(int slack = 0) const {
    Problem equal = *this;
    if (!groups) return equal;
    int& divided = groups.side == Grouping::Rows ? equal.m : equal.k;
    if (groups.side == Grouping::Rows) equal.batch = std::max(std::min(batch, m), 1);
    divided = ceil_div(divided, equal.batch) + slack;
    equal.a.batch_stride = equal.b.batch_stride = std::int64_t{divided} * kVectorBytes;
    return equal;
  }

  // For a grouped kernel: its batch has room for every window, and if K is divided, the operands are windows.
  [[nodiscard]] Problem in_windows() const {
    Problem seen = *this;
    seen.batch = std::max((groups.side == Grouping::Rows ? m : k) + 1, batch);
    if (groups.side == Grouping::K) {
      for (Matrix* matrix : {&seen.a, &seen.b}) matrix->batch_stride = matrix->column_stride;
    }
    return seen;
  }

  // The product that gives `rows` x `columns` of the output from `origin` on. b must not be packed or stacked.
  [[nodiscard]] Problem part(Position origin, int rows, int columns) const {
    Problem part = *this;
    part.m = rows;
    part.n = columns;
    for (Matrix* matrix : {&part.a, &part.a2, &part.row_sums}) *matrix = matrix->from(origin.row, 0);
    for (Matrix* matrix : {&part.b, &part.b2}) *matrix = matrix->from(origin.column, 0);
    for (Term& term : part.terms)
      term = {term.a.from(origin.row, 0), term.b.from(origin.column, 0), term.b2.from(origin.column, 0), term.k};
    if (origin.column > 0) part.row_sums = {};  // the part beside it gives them
    return part;
  }
};

// Where a tile's operands begin: each one's matrix of the batch, first row and first k.
struct OperandOrigins {
  Position a, b;
  int metadata = 0;     // the matrix of the batch, for a packed b
  int k_end = INT_MAX;  // for the multistage loop, if K ends before the operands do
  int a_end = INT_MAX;  // the row of a from which no result is stored, if that is before a ends

  // Of the tile at that position in the output.
  static WARPGEMM_HOST_DEVICE OperandOrigins of(Position tile) {
    return {.a = {tile.batch, tile.row, 0}, .b = {tile.batch, tile.column, 0}};
  }
};

// Among how many blocks the K of each output tile is divided.
struct SplitK {
  static constexpr int kLargestCluster = 8;  // the largest that every Hopper GPU has

  // The blocks of a cluster add up their accumulators through distributed shared memory.
  int cluster = 1;
  // Each part is written to a workspace in global memory, for a second kernel to add up. The kernel sees the parts as
  // the Problem's batch, whose matrices all share one a and one b.
  int workspace = 1;

  bool operator==(const SplitK&) const = default;
  [[nodiscard]] int parts() const { return cluster * workspace; }
};

// For a kernel that leaves them open until it is launched: the rows of a tile, and the shape of a cluster.
struct RuntimeTile {
  static constexpr int kMostStages = 16;

  int rows = 0;
  int cluster_m = 1;  // blocks along M, which multicast B
  int cluster_n = 1;  // blocks along N, which multicast A

  bool operator==(const RuntimeTile&) const = default;
  [[nodiscard]] WARPGEMM_HOST_DEVICE int cluster_size() const { return cluster_m * cluster_n; }

  [[nodiscard]] constexpr bool is_among(int fewest_rows, int most_rows, int row_step) const {
    const auto is_side = [](int blocks) { return blocks == 1 || blocks == 2 || blocks == 4; };
    return rows >= fewest_rows && rows <= most_rows && rows % row_step == 0 && is_side(cluster_m) &&
           is_side(cluster_n) && cluster_m * cluster_n <= SplitK::kLargestCluster;
  }

  // The lines of 128 bytes that A has in a stage: if K-major, whole swizzle periods from each block.
  [[nodiscard]] constexpr int lines_of_a(Major major) const {
    return major == Major::K ? round_up(rows, 8 * cluster_n) : rows;
  }

  // The depth of a pipeline of `bytes`, for a tile with `lines_of_b` rows of B.
  [[nodiscard]] constexpr int stages(int bytes, Major major_a, int lines_of_b) const {
    return std::min(bytes / ((lines_of_a(major_a) + lines_of_b) * 128), kMostStages);
  }
};

}  // namespace warpgemm
