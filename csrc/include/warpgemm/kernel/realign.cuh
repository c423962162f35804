// Copies an operand that a kernel cannot read as it is into one with vector rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

// `Bits` is an unsigned integer of the element's size.
template <class Bits>
struct Realign {
  static constexpr int kThreads = 256, kMinBlocks = 4, kSharedBytes = 0;

  struct Parameters {
    Matrix from, to;
    Extent extent;
  };

  static cudaError_t launch(const Matrix& from, const Matrix& to, Extent extent, const Queue& queue) {
    const std::int64_t blocks = ceil_div<std::int64_t>(vectors(extent), kThreads);
    return kernel::launch<Realign>({from, to, extent}, {static_cast<int>(std::min(blocks, kMaxExtent))}, queue);
  }

  // A thread moves one vector of a row. Neighbouring threads follow the source's contiguous dimension.
  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* /*shared*/) {
    arch::follow_previous_grid();
    const Extent extent = parameters.extent;
    const bool transposes = parameters.from.row_stride == 1;
    const int per_row = ceil_div(extent.columns, kVectorElements);
    const int inner = transposes ? extent.rows : per_row, outer = transposes ? per_row : extent.rows;
    const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
    for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < vectors(extent); i += stride) {
      const auto fast = static_cast<int>(i % inner), slow = static_cast<int>(i / inner % outer);
      const Position at{static_cast<int>(i / inner / outer), transposes ? fast : slow,
                        (transposes ? slow : fast) * kVectorElements};
      Vector<Bits>::load(parameters.from, at, extent.columns).store(parameters.to, at, extent.columns);
    }
  }

 private:
  static WARPGEMM_HOST_DEVICE std::int64_t vectors(Extent extent) {
    return std::int64_t{extent.batch} * extent.rows * ceil_div(extent.columns, kVectorElements);
  }
};

}  // namespace warpgemm::kernel
