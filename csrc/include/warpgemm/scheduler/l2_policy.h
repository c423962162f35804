// How a Hopper launch uses L2. None of it changes a result; on an H100, each rule gains 3 to 10% where it applies.
//
// SMs together draw about 30 bytes a cycle each from L2, and a 128 x 128 tile needs 64. It gets them because requests
// for one line merge, if they come from neighbouring SMs at nearly the same time. So it matters which tiles are
// neighbours.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/core/problem.h"
#include "warpgemm/scheduler/raster.h"

namespace warpgemm::scheduler {

// How a launch cuts its problem.
struct Tiling {
  int tile_m, tile_n;
  int cluster_tiles;  // the number of tiles, counting those that a cluster computes together as one
  int cluster_size;
  int k_lines;  // of 128 bytes, in each tile that a block computes
};

struct L2Policy {
  int raster_group_rows;
  int prefetched_k_lines;  // brought into L2 while the previous kernel ends
  bool evicts_b_first;
  bool uses_pdl;
};

inline L2Policy l2_policy(const Problem& problem, const Tiling& tiling, int sm_count) {
  const bool is_one_wave = tiling.cluster_size == 1 && tiling.cluster_tiles <= sm_count;
  const std::int64_t b_bytes = std::int64_t{problem.n} * problem.k * size_of(problem.a.type);
  const bool streams_b = problem.m <= 128 && b_bytes >= std::int64_t{16} * 1024 * 1024;
  const bool a_is_larger = problem.m > problem.n && tiling.tile_m >= tiling.tile_n;
  return {
      // Neighbours share the larger operand: B down a raster group, or A along a row of tiles.
      .raster_group_rows = is_one_wave && a_is_larger ? tiling.tile_m : kRasterGroupRows,
      // A long prefetch keeps memory busy between two kernels, but delays the first k-tile's data.
      .prefetched_k_lines = streams_b ? std::clamp(tiling.k_lines / 4, 3, 16) : 3,
      // All the tiles that read a part of B run at once. A batch that shares both operands is a split-K workspace.
      .evicts_b_first =
          problem.m <= 512 && (problem.batch == 1 || (problem.a.batch_stride == 0 && problem.b.batch_stride == 0)),
      // With PDL, blocks take SMs as they come free, which scatters neighbours. A long, full wave loses more by that
      // than it gains.
      .uses_pdl = !is_one_wave || problem.m <= 128 || tiling.k_lines < 48 || 6 * tiling.cluster_tiles < 5 * sm_count,
  };
}

}  // namespace warpgemm::scheduler
