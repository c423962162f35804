// Copies an operand that a kernel cannot read as it is into one with vector rows.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/pass/strided_grid.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// `Bits` is an unsigned integer of the element's size. The copy's rows must have room for padding, which is set to zero
// as far as a loader's last vector reaches.
template <class Bits>
struct Realign : StridedGrid {
  static constexpr int kMinBlocks = 4;

  struct Params {
    Matrix from, to;
    Extent extent;
  };

  static cudaError_t launch(const Matrix& from, const Matrix& to, Extent extent, const kernel::Queue& queue) {
    return kernel::launch<Realign>({from, to, extent}, grid_for(vectors(extent)), queue);
  }

  // A thread moves one vector of a row. Neighbouring threads follow the source's contiguous dimension.
  static WARPGEMM_DEVICE void run(const Params& params, char* /*shared*/) {
    arch::pdl_wait();
    const Extent extent = params.extent;
    const bool transposes = params.from.row_stride == 1;
    const int per_row = padded_columns(extent) / kVectorElements;
    const int inner = transposes ? extent.rows : per_row, outer = transposes ? per_row : extent.rows;
    for (std::int64_t i = first_item(); i < vectors(extent); i += item_stride()) {
      const auto fast = static_cast<int>(i % inner), slow = static_cast<int>(i / inner % outer);
      const Position at{static_cast<int>(i / inner / outer), transposes ? fast : slow,
                        (transposes ? slow : fast) * kVectorElements};
      Vector<Bits>::load(params.from, at, extent.columns).store(params.to, at, padded_columns(extent));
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

}  // namespace warpgemm::pass
