// Copies a 16-bit operand that cannot be read in vectors into one that can.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

struct Realign {
  static constexpr int kThreads = 256, kMinBlocks = 4, kSharedBytes = 0;

  struct Parameters {
    Matrix from, to;
    Extent extent;
  };

  // Neighbouring threads go along the rows of `to`.
  static cudaError_t launch(const Matrix& from, const Matrix& to, Extent extent, const Queue& queue) {
    const std::int64_t blocks = ceil_div<std::int64_t>(vectors(extent), kThreads);
    return kernel::launch<Realign>({from, to, extent}, {static_cast<int>(std::min(blocks, kMaxExtent))}, queue);
  }

  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* /*shared*/) {
    const Extent extent = parameters.extent;
    const int per_row = ceil_div(extent.columns, kVectorElements);
    const std::int64_t stride = std::int64_t{gridDim.x} * kThreads;
    for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < vectors(extent); i += stride) {
      const std::int64_t row = i / per_row;
      const Position at{static_cast<int>(row / extent.rows), static_cast<int>(row % extent.rows),
                        static_cast<int>(i % per_row) * kVectorElements};
      Vector<std::uint16_t>::load(parameters.from, at, extent.columns).store(parameters.to, at, extent.columns);
    }
  }

 private:
  static WARPGEMM_HOST_DEVICE std::int64_t vectors(Extent extent) {
    return std::int64_t{extent.batch} * extent.rows * ceil_div(extent.columns, kVectorElements);
  }
};

}  // namespace warpgemm::kernel
