// The scheduler that launches one block for each tile, and leaves their order in time to the hardware.
#pragma once

#include "warpgemm/scheduler/raster.h"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::scheduler {

template <class Mainloop>
class SingleTile {
  using Tile = typename Mainloop::OutputTile;

 public:
  using Arguments = SplitK;
  using Work = bool;  // whether the block's tile is still to be computed
  static constexpr bool kReadsMemory = false;

  struct Params {
    Raster<Tile> raster;
    int k_tiles;  // of one segment, since the multistage loop runs through each segment in turn
    int workspace_splits;
    Grid grid;
  };

  static bool accepts(const Problem& problem, SplitK split) {
    return Raster<Tile>::can_number(problem.output_extent()) && split.cluster == 1 &&
           (split.workspace == 1 || Mainloop::kCanSplitInWorkspace);
  }

  static Params make_params(const Problem& problem, SplitK split, int /*sm_count*/) {
    const Raster<Tile> raster(problem.output_extent(), kRasterGroupRows / Tile::kM);
    return {raster, ceil_div(problem.k, Tile::kK), split.workspace, {.blocks = raster.count()}};
  }

  WARPGEMM_DEVICE explicit SingleTile(const Params& params) : params_(params), origin_(params.raster[blockIdx.x]) {}

  WARPGEMM_DEVICE Work first() const { return true; }
  WARPGEMM_DEVICE Work next(Work /*work*/) const { return false; }
  WARPGEMM_DEVICE bool has(Work work) const { return work; }
  WARPGEMM_DEVICE Position origin(Work /*work*/) const { return origin_; }
  WARPGEMM_DEVICE Position cluster_origin(Work work) const { return origin(work); }

  WARPGEMM_DEVICE KRange k_range(Work /*work*/) const {
    const KRange all{0, params_.k_tiles};
    const bool is_split = Mainloop::kCanSplitInWorkspace && params_.workspace_splits > 1;
    return is_split ? all.part(origin_.batch, params_.workspace_splits) : all;
  }

 private:
  const Params& params_;
  Position origin_;
};

}  // namespace warpgemm::scheduler
