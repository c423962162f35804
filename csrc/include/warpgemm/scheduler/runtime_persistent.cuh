// The scheduler of a persistent grid, as in persistent.cuh, for a tile and a cluster that are chosen at launch.
#pragma once

#include <algorithm>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/scheduler/raster.h"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::scheduler {

template <class Mainloop>
class RuntimePersistent {
  using Tile = typename Mainloop::OutputTile;
  using ClusterRaster = Raster<Shape<1, 1>>;  // its positions count the tiles of whole clusters

 public:
  using Arguments = RuntimeTile;
  using Work = int;  // the number of the cluster's tile
  static constexpr bool kReadsMemory = false;

  struct Params {
    ClusterRaster raster;
    Divisor cluster_size, cluster_m, cluster_rows, cluster_columns;
    int rows, clusters, k_tiles;
    L2Policy l2;
    Grid grid;
  };

  static bool accepts(const Problem& problem, RuntimeTile tile) {
    return Mainloop::accepts(tile) && ClusterRaster::can_number(cluster_tiles(problem, tile));
  }

  static Params make_params(const Problem& problem, RuntimeTile tile, int sm_count) {
    const int tiles = ClusterRaster::count_of(cluster_tiles(problem, tile)), size = tile.cluster_size();
    const int clusters = std::min(tiles, std::max(arch::sms_in_clusters(sm_count, size) / size, 1));
    const int k_tiles = problem.k_tiles(Tile::kK), cluster_rows = tile.rows * tile.cluster_m;
    const L2Policy l2 = l2_policy(problem,
                                  {.tile_m = tile.rows,
                                   .tile_n = Mainloop::Tile::kN,
                                   .cluster_tiles = tiles,
                                   .cluster_size = size,
                                   .k_lines = k_tiles},
                                  sm_count);
    return {.raster = ClusterRaster(cluster_tiles(problem, tile), ceil_div(l2.raster_group_rows, cluster_rows)),
            .cluster_size = Divisor(size),
            .cluster_m = Divisor(tile.cluster_m),
            .cluster_rows = Divisor(cluster_rows),
            .cluster_columns = Divisor(Tile::kN * tile.cluster_n),
            .rows = tile.rows,
            .clusters = clusters,
            .k_tiles = k_tiles,
            .l2 = l2,
            .grid = {.blocks = clusters * size, .cluster_size = size}};
  }

  WARPGEMM_DEVICE explicit RuntimePersistent(const Params& params) : params_(params) {}

  WARPGEMM_DEVICE Work first() const { return arch::cluster_id(); }
  WARPGEMM_DEVICE Work next(Work work) const { return work + params_.clusters; }
  WARPGEMM_DEVICE bool has(Work work) const { return work < params_.raster.count(); }
  WARPGEMM_DEVICE KRange k_range(Work /*work*/) const { return {0, params_.k_tiles}; }

  // The block's tile may lie wholly outside the output. It then stores nothing, but still loads its share of the
  // multicast operand for the others.
  WARPGEMM_DEVICE Position origin(Work work) const {
    const Position cluster = params_.raster[work];
    unsigned rank_m = rank();
    const unsigned rank_n = params_.cluster_m.divide(rank_m);
    return {cluster.batch, static_cast<int>(cluster.row * params_.cluster_rows.value() + rank_m * params_.rows),
            static_cast<int>(cluster.column * params_.cluster_columns.value() + rank_n * Tile::kN)};
  }

  static WARPGEMM_DEVICE bool splits_in_cluster() { return false; }
  WARPGEMM_DEVICE int cluster_size() const { return static_cast<int>(params_.cluster_size.value()); }
  WARPGEMM_DEVICE int rank() const { return static_cast<int>(blockIdx.x) & (cluster_size() - 1); }

  // The first tiles that share an operand divide its prefetches among themselves.
  WARPGEMM_DEVICE PrefetchShare share_of_a(Position origin) const {
    unsigned column = origin.column;
    return {static_cast<int>(params_.cluster_columns.divide(column)), params_.raster.columns()};
  }
  WARPGEMM_DEVICE PrefetchShare share_of_b(Position origin) const {
    unsigned row = origin.row;
    return {static_cast<int>(params_.cluster_rows.divide(row)), params_.raster.group_tiles()};
  }

 private:
  static Extent cluster_tiles(const Problem& problem, RuntimeTile tile) {
    return {problem.batch, ceil_div(problem.m, tile.rows * tile.cluster_m),
            ceil_div(problem.n, Tile::kN * tile.cluster_n)};
  }

  const Params& params_;
};

}  // namespace warpgemm::scheduler
