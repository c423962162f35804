// Fills an operand's tile in shared memory by TMA.
#pragma once

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::kernel {

// `Sharers` blocks, the whole cluster if more than one, need the same tile. Each fetches its share of the lines of
// every panel and multicasts it to all, so the tile leaves L2 once.
template <class Layout, int Sharers>
struct TmaLoader {
  static constexpr int kBoxLines = Layout::kPanelLines / Sharers;
  static_assert(kBoxLines % 8 == 0, "a box starts on a swizzle period");
  static_assert(kBoxLines <= 256, "TMA's largest box");

  static cudaError_t encode(arch::TensorMap& map, const Matrix& operand, Extent extent) {
    if (Layout::kMajor == Major::K) return encode_tensor_map(map, operand, extent, kBoxLines, Layout::kLineElements);
    return encode_tensor_map(map, operand.transposed(), {extent.batch, extent.columns, extent.rows}, kBoxLines,
                             Layout::kLineElements);
  }

  // By one thread. `tile` is the batch, first row and first k; `rank` is the block's place in its cluster.
  static WARPGEMM_DEVICE void load(arch::SharedAddress to, const arch::TensorMap& from, Position tile, int rank,
                                   arch::Mbarrier barrier) {
    const int line = Sharers > 1 ? rank * kBoxLines : 0;
    const Position first = Layout::kMajor == Major::K ? tile : Position{tile.batch, tile.column, tile.row};
#pragma unroll
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      const arch::SharedAddress address = to + panel * Layout::kPanelBytes + line * Layout::kLineBytes;
      const Position box = from.box(first.moved(line, panel * Layout::kLineElements));
      if constexpr (Sharers > 1) {
        arch::tma_load_multicast(address, from.map, box, barrier, (1 << Sharers) - 1);
      } else {
        arch::tma_load(address, from.map, box, barrier);
      }
    }
  }
};

}  // namespace warpgemm::kernel
