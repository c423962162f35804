// The scheduler of a grouped product, for either main loop. core/groups.h describes the windows that it points into.
//
// The tiles are numbered group after group, and each cluster takes its tiles in a grid-stride loop. So the grid does
// not depend on the groups' sizes, and a block learns them as it passes their ends.
#pragma once

#include <algorithm>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/scheduler/raster.h"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::scheduler {

// `Cluster` is Shape<1, 1> for the multistage loop.
template <class Mainloop, Grouping Side, class Cluster, int BlocksOnSm = 1>
class Grouped {
  using Tile = typename Mainloop::OutputTile;
  using ClusterTile = Shape<Tile::kM * Cluster::kM, Tile::kN * Cluster::kN>;
  static constexpr int kClusterSize = Cluster::kM * Cluster::kN;
  static constexpr unsigned kBandTiles = kRasterGroupRows / ClusterTile::kM;
  static constexpr bool kDividesRows = Side == Grouping::Rows;
  static constexpr bool kIsMultistage = requires { Mainloop::kTakesSecondSegment; };  // and runs each segment in turn

 public:
  using Arguments = SplitK;
  static constexpr bool kReadsMemory = true;
  static constexpr Grouping kGrouping = Side;

  struct Work {
    int group, begin, end;
    unsigned tile;  // its number within the group

    WARPGEMM_HOST_DEVICE bool operator==(const Work& other) const { return group == other.group && tile == other.tile; }
  };

  struct Params {
    const int* ends;
    int groups, all_groups;  // the second counts the rest of the rows, if those get zeros
    int total;               // of the divided side
    unsigned rows, columns;  // of a group's tiles; the first only if K is divided
    int k_tiles;             // only if the rows are divided
    L2Policy l2;
    Grid grid;
  };

  static bool accepts(const Problem& problem, SplitK split) {
    return problem.groups.side == Side && split.parts() == 1 && (kDividesRows || !problem.a2) &&
           Raster<ClusterTile>::can_number({1, problem.m, problem.n});
  }

  static Params make_params(const Problem& problem, SplitK /*split*/, int sm_count) {
    const Groups& groups = problem.groups;
    const int all_groups = groups.count + (kDividesRows && groups.zeroes_rest ? 1 : 0);
    const unsigned rows = ceil_div(problem.m, ClusterTile::kM), columns = ceil_div(problem.n, ClusterTile::kN);
    const std::int64_t most_rows =
        kDividesRows ? std::min<std::int64_t>(problem.m, rows + all_groups) : std::int64_t{rows} * all_groups;
    const int room = std::max(arch::sms_in_clusters(sm_count, kClusterSize) / kClusterSize, 1) * BlocksOnSm;
    const auto clusters = static_cast<int>(std::min<std::int64_t>(most_rows * columns, room));
    return {
        .ends = groups.ends,
        .groups = groups.count,
        .all_groups = all_groups,
        .total = kDividesRows ? problem.m : problem.k,
        .rows = rows,
        .columns = columns,
        .k_tiles = kIsMultistage ? ceil_div(problem.k, Tile::kK) : problem.k_tiles(Tile::kK),
        // An expert's weight is read by tiles that all run at once, and then never again.
        .l2 = {.evicts_b_first = kDividesRows && problem.m / std::max(groups.count, 1) <= Tile::kM, .uses_pdl = true},
        .grid = {.blocks = clusters * kClusterSize, .cluster_size = kClusterSize}};
  }

  WARPGEMM_DEVICE explicit Grouped(const Params& params) : Grouped(params, blockIdx.x) {}
  WARPGEMM_HOST_DEVICE Grouped(const Params& params, unsigned block) : params_(params), block_(block) {}

  // These two are called by a whole warp.
  WARPGEMM_HOST_DEVICE Work first() const { return found({0, 0, end_of(0, 0), block_ / kClusterSize}); }
  WARPGEMM_HOST_DEVICE Work next(Work work) const {
    work.tile += params_.grid.blocks / kClusterSize;
    return found(work);
  }

  WARPGEMM_HOST_DEVICE bool has(Work work) const { return work.group < params_.all_groups; }
  WARPGEMM_HOST_DEVICE bool is_rest(Work work) const { return work.group >= params_.groups; }

  WARPGEMM_HOST_DEVICE KRange k_range(Work work) const {
    if (kDividesRows) return {0, is_rest(work) ? 0 : params_.k_tiles};
    return {0, ceil_div(work.end - work.begin, Tile::kK)};
  }

  // The block's tile may lie wholly outside its window. It then stores nothing, but still loads
  // its share of the multicast operand for the others.
  WARPGEMM_HOST_DEVICE Position origin(Work work) const {
    const Position tile = within_group(work);
    return kDividesRows ? Position{work.end, start_in_window(work) + tile.row, tile.column} : tile;
  }

  // TMA clips K only at the start of a window, so there the first k-tile is the short one.
  WARPGEMM_HOST_DEVICE OperandOrigins operands(Work work) const {
    const Position tile = within_group(work);
    if (kDividesRows) {
      return {.a = {0, work.begin + tile.row, 0},
              .b = {work.group, tile.column, 0},
              .metadata = work.group,
              .a_end = work.end};
    }
    const int size = work.end - work.begin, first_k = kIsMultistage ? 0 : size - round_up(size, Tile::kK);
    return {.a = {work.begin, tile.row, first_k}, .b = {work.begin, tile.column, first_k}, .k_end = size};
  }

  static WARPGEMM_HOST_DEVICE bool splits_in_cluster() { return false; }
  WARPGEMM_HOST_DEVICE int cluster_size() const { return kClusterSize; }
  WARPGEMM_HOST_DEVICE int rank() const { return static_cast<int>(block_ % kClusterSize); }

 private:
  // Whatever the ends hold, the groups are disjoint and lie inside the matrix.
  WARPGEMM_HOST_DEVICE int end_of(int group, int begin) const {
    const int given = group < params_.groups ? params_.ends[group] : params_.total;
    const int end = min(max(given, begin), params_.total);
#ifdef __CUDA_ARCH__
    return arch::uniform(end);
#else
    return end;
#endif
  }

  // In decoding most groups of rows are empty, so each lane looks at one. This may stop at an empty group all the same.
  WARPGEMM_HOST_DEVICE int past_empty_groups(int group, [[maybe_unused]] int begin) const {
#ifdef __CUDA_ARCH__
    if constexpr (kDividesRows) {
      const int own = group + arch::lane_id();
      const bool stops = own >= params_.groups || arch::lane_id() == kWarpSize - 1 || params_.ends[own] > begin;
      return group + __ffs(static_cast<int>(__ballot_sync(~0U, stops))) - 1;
    }
#endif
    return group;
  }

  WARPGEMM_HOST_DEVICE int start_in_window(Work work) const { return params_.total - (work.end - work.begin); }

  WARPGEMM_HOST_DEVICE unsigned tile_rows(Work work) const {
    return kDividesRows ? ceil_div<unsigned>(work.end - work.begin, ClusterTile::kM) : params_.rows;
  }

  // Moves on from group to group, until the tile's number lies within one.
  WARPGEMM_HOST_DEVICE Work found(Work work) const {
#pragma unroll 1
    while (has(work) && work.tile >= tile_rows(work) * params_.columns) {
      const int group = past_empty_groups(work.group + 1, work.end);
      work = {group, work.end, end_of(group, work.end), work.tile - tile_rows(work) * params_.columns};
    }
    return work;
  }

  // As in raster.h, the order runs down each column of a band of rows, so that neighbours share their part of B.
  WARPGEMM_HOST_DEVICE Position within_group(Work work) const {
    const unsigned band = work.tile / (kBandTiles * params_.columns),
                   index = work.tile % (kBandTiles * params_.columns);
    const unsigned height = min(tile_rows(work) - band * kBandTiles, kBandTiles);
    const Position cluster{work.group, static_cast<int>((band * kBandTiles + index % height) * ClusterTile::kM),
                           static_cast<int>(index / height * ClusterTile::kN)};
    return cluster.moved(rank() % Cluster::kM * Tile::kM, rank() / Cluster::kM * Tile::kN);
  }

  const Params& params_;
  unsigned block_;
};

}  // namespace warpgemm::scheduler
