// Copies an operand that a kernel cannot read as it is into one with vector rows.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/kernel/strided_grid.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

// `Bits` is an unsigned integer of the element's size. The copy's rows must have room for padding, which is set to zero
// as far as a loader's last vector reaches.
template <class Bits>
struct Realign : StridedGrid {
  static constexpr int kMinBlocks = 4;

  struct Parameters {
    Matrix from, to;
    Extent extent;
  };

  static cudaError_t launch(const Matrix& from, const Matrix& to, Extent extent, const Queue& queue) {
    return kernel::launch<Realign>({from, to, extent}, grid_for(vectors(extent)), queue);
  }

  // A thread moves one vector of a row. Neighbouring threads follow the source's contiguous dimension.
  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* /*shared*/) {
    arch::follow_previous_grid();
    const Extent extent = parameters.extent;
    const bool transposes = parameters.from.row_stride == 1;
    const int per_row = padded_columns(extent) / kVectorElements;
    const int inner = transposes ? extent.rows : per_row, outer = transposes ? per_row : extent.rows;
    for (std::int64_t i = first_item(); i < vectors(extent); i += item_stride()) {
      const auto fast = static_cast<int>(i % inner), slow = static_cast<int>(i / inner % outer);
      const Position at{static_cast<int>(i / inner / outer), transposes ? fast : slow,
                        (transposes ? slow : fast) * kVectorElements};
      Vector<Bits>::load(parameters.from, at, extent.columns).store(parameters.to, at, padded_columns(extent));
    }
  }

 private:
  static WARPGEMM_HOST_DEVICE int padded_columns(Extent extent) {
    return round_up(extent.columns, sizeof(Bits) == 1 ? kVectorBytes : kVectorElements);
  }

  static WARPGEMM_HOST_DEVICE std::int64_t vectors(Extent extent) {
    return std::int64_t{extent.batch} * extent.rows * (padded_columns(extent) / kVectorElements);
  }
};

}  // namespace warpgemm::kernel
