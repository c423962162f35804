// The grid-stride loop of an element-wise kernel. Each thread has one item, unless there are more than a grid holds.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/core/matrix.h"
#include "warpgemm/kernel/launch.cuh"

namespace warpgemm::pass {

struct StridedGrid {
  static constexpr int kThreads = 256, kSharedBytes = 0;

  static Grid grid_for(std::int64_t items) {
    return {.blocks = static_cast<int>(std::min(ceil_div<std::int64_t>(items, kThreads), kMaxExtent))};
  }

  static WARPGEMM_DEVICE std::int64_t first_item() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }
  static WARPGEMM_DEVICE std::int64_t item_stride() { return std::int64_t{gridDim.x} * kThreads; }
};

}  // namespace warpgemm::pass
