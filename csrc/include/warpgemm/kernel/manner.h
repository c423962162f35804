// How a Hopper launch treats L2. None of it changes a result; each rule is worth 3 to 10% on an H100, where it applies.
//
// SMs together draw about 30 bytes a cycle each from L2, and a 128 x 128 tile needs 64. It gets them because requests
// for one line merge, if they come from neighbouring SMs at nearly the same time. So it matters which tiles are
// neighbours.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/core/problem.h"
#include "warpgemm/kernel/scheduler.h"

namespace warpgemm::kernel {

struct Work {
  int tile_m, tile_n;
  int tiles;  // of clusters
  int cluster_size;
  int steps;  // of 128 bytes of K, for each tile of a block
};

struct Manner {
  int band_rows;         // of the TileOrder
  int prefetched_steps;  // brought into L2 while the previous kernel ends
  bool reads_b_once;
  bool starts_early;
};

inline Manner manner_of(const Gemm& gemm, const Work& work, int sm_count) {
  const bool is_one_wave = work.cluster_size == 1 && work.tiles <= sm_count;
  const std::int64_t b_bytes = std::int64_t{gemm.n} * gemm.k * size_of(gemm.a.type);
  const bool streams_b = gemm.m <= 128 && b_bytes >= std::int64_t{16} * 1024 * 1024;
  return {
      // Neighbours share the larger operand: B down a band, A along a row of tiles.
      .band_rows = is_one_wave && gemm.m > gemm.n && work.tile_m >= work.tile_n ? work.tile_m : kBandRows,
      // A long prefetch keeps memory busy between two kernels, but delays the first step's data.
      .prefetched_steps = streams_b ? std::clamp(work.steps / 4, 3, 16) : 3,
      // All the tiles that read a part of B run at once.
      .reads_b_once = gemm.m <= 512 && (gemm.batch == 1 || gemm.batch_slices_k),
      // Blocks that start early take SMs as they come free, which scatters neighbours. A long, full wave loses more by
      // that than it gains.
      .starts_early = !is_one_wave || gemm.m <= 128 || work.steps < 32 || 4 * work.tiles < 3 * sm_count,
  };
}

}  // namespace warpgemm::kernel
