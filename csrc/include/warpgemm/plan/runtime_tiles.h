// The tiles that are worth an estimate, for a kernel whose tile is chosen at launch.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "warpgemm/arch/tags.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/kernel.h"

namespace warpgemm::plan {

// Other clusters have not been measured to gain anything over these.
inline constexpr auto kClusters =
    std::to_array<RuntimeTile>({{}, {.cluster_m = 2}, {.cluster_n = 2}, {.cluster_m = 4}, {.cluster_n = 4}});

// A wave's time grows with the height of its tiles. So for each shape of cluster, and each of the few smallest numbers
// of waves, it calls `use` with the shortest tile that covers the rows in that many. Before those comes the tallest
// tile that divides the rows evenly, whose last wave may be worth a launch of its own.
template <class Use>
void each_runtime_tile(const Kernel& kernel, const Problem& problem, const Device& device, Use use) {
  constexpr int kWaveCounts = 3;
  const std::int64_t rows = std::max(problem.m, 1);
  for (RuntimeTile tile : kClusters) {
    const int size = tile.cluster_size(), clusters = arch::sms_in_clusters(device.sm_count, size) / size;
    const std::int64_t across = std::max<std::int64_t>(
        std::int64_t{problem.batch} * ceil_div(problem.n, kernel.output_columns * tile.cluster_n), 1);
    const std::int64_t fewest_down = ceil_div<std::int64_t>(rows, std::int64_t{kernel.tile_m} * tile.cluster_m);
    if (clusters == 0) continue;

    std::int64_t down = fewest_down;
    const auto use_lowest = [&] {
      const int lowest = std::max(round_up(static_cast<int>(ceil_div(rows, down * tile.cluster_m)), kernel.row_step),
                                  kernel.fewest_rows);
      if (std::exchange(tile.rows, lowest) != lowest) use(tile);
    };
    if (down * across > clusters) use_lowest();
    for (int i = 0; i < kWaveCounts && tile.rows != kernel.fewest_rows; ++i, ++down) {
      down = ceil_div<std::int64_t>(down * across, clusters) * clusters / across;  // the most that add no wave
      use_lowest();
    }
  }
}

}  // namespace warpgemm::plan
