// The scheduler of a persistent grid, which has no more blocks than fit the GPU at once. Each cluster takes its tiles
// in a grid-stride loop, which starts at the cluster's own number.
#pragma once

#include <algorithm>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/scheduler/raster.h"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::scheduler {

template <class Mainloop>
class Persistent {
  using Tile = typename Mainloop::OutputTile;
  using Cluster = typename Mainloop::Cluster;
  using ClusterTile = Shape<Tile::kM * Cluster::kM, Tile::kN * Cluster::kN>;
  static constexpr int kMulticastSize = Cluster::kM * Cluster::kN;
  static constexpr bool kCanSplit = Mainloop::kCanSplitInCluster;

 public:
  using Arguments = SplitK;
  using Work = int;  // the number of the cluster's tile
  static constexpr bool kReadsMemory = false;

  struct Params {
    Raster<ClusterTile> raster;
    int k_tiles;
    SplitK split;
    L2Policy l2;
    Grid grid;
  };

  static bool accepts(const Problem& problem, SplitK split) {
    return Raster<ClusterTile>::can_number(problem.output_extent()) && (split.cluster == 1 || kCanSplit) &&
           (split.workspace == 1 || Mainloop::kCanSplitInWorkspace);
  }

  static Params make_params(const Problem& problem, SplitK split, int sm_count) {
    const int tiles = Raster<ClusterTile>::count_of(problem.output_extent());
    const int size = split.cluster * kMulticastSize, k_tiles = problem.k_tiles(Tile::kK);
    const int room = std::max(arch::sms_in_clusters(sm_count, size) / size, 1);
    const int clusters = split.parts() > 1 ? tiles : std::min(tiles, room);  // a split tile is its block's only one
    const L2Policy l2 = l2_policy(problem,
                                  {.tile_m = Tile::kM,
                                   .tile_n = Mainloop::Tile::kN,
                                   .cluster_tiles = tiles,
                                   .cluster_size = size,
                                   .k_lines = k_tiles * Mainloop::Tile::kK / split.parts()},
                                  sm_count);
    const Raster<ClusterTile> raster(problem.output_extent(), l2.raster_group_rows / ClusterTile::kM);
    return {raster, k_tiles, split, l2, {.blocks = clusters * size, .cluster_size = size}};
  }

  WARPGEMM_DEVICE explicit Persistent(const Params& params)
      : params_(params),
        cluster_(kCanSplit ? arch::cluster_id() : static_cast<int>(blockIdx.x / kMulticastSize)),
        clusters_(kCanSplit ? arch::cluster_count() : static_cast<int>(gridDim.x / kMulticastSize)),
        rank_(static_cast<int>(blockIdx.x) - cluster_ * cluster_size()),
        k_range_{0, params.k_tiles} {
    if (Mainloop::kCanSplitInWorkspace && params.split.workspace > 1)
      k_range_ = k_range_.part(params.raster[cluster_].batch, params.split.workspace);
    if (splits_in_cluster()) k_range_ = k_range_.part(rank_, cluster_size());
  }

  WARPGEMM_DEVICE Work first() const { return cluster_; }
  WARPGEMM_DEVICE Work next(Work work) const { return work + clusters_; }
  WARPGEMM_DEVICE bool has(Work work) const { return work < params_.raster.count(); }
  WARPGEMM_DEVICE KRange k_range(Work /*work*/) const { return k_range_; }

  WARPGEMM_DEVICE Position cluster_origin(Work work) const { return params_.raster[work]; }

  // The block's tile may lie wholly outside the output. It then multiplies zeros and stores nothing, but still loads
  // its share of the multicast operand for the others.
  WARPGEMM_DEVICE Position origin(Work work) const {
    if (kMulticastSize == 1) return params_.raster[work];
    return params_.raster[work].moved(rank_ % Cluster::kM * Tile::kM, rank_ / Cluster::kM * Tile::kN);
  }

  // It reads a special register each time, so that the answer occupies no register during the main loop.
  static WARPGEMM_DEVICE bool splits_in_cluster() { return kCanSplit && arch::cluster_size() > 1; }
  WARPGEMM_DEVICE int cluster_size() const { return kCanSplit ? params_.split.cluster : kMulticastSize; }
  WARPGEMM_DEVICE int rank() const { return rank_; }

  // The first tiles that share an operand divide its prefetches among themselves.
  WARPGEMM_DEVICE PrefetchShare share_of_a(Position origin) const {
    return {origin.column / ClusterTile::kN, params_.raster.columns()};
  }
  WARPGEMM_DEVICE PrefetchShare share_of_b(Position origin) const {
    return {origin.row / ClusterTile::kM, params_.raster.group_tiles()};
  }

 private:
  const Params& params_;
  int cluster_, clusters_, rank_;
  KRange k_range_;
};

}  // namespace warpgemm::scheduler
