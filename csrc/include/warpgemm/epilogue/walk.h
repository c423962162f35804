// The policy that cuts a warp's accumulator into the pieces that the epilogue moves to and from memory, one an
// iteration. This one serves SIMT, mma.sync and wgmma; WmmaWalk has the same form.
#pragma once

#include <type_traits>

#include "warpgemm/core/shape.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::epilogue {

// Registers cannot be indexed at run time. This bisects to a branch in which `index` is an integral_constant.
template <int Last, int First = 0, class Use>
WARPGEMM_HOST_DEVICE void with_constant(int index, Use use) {
  if constexpr (Last - First == 1) {
    use(std::integral_constant<int, First>{});
  } else if (constexpr int kMiddle = (First + Last) / 2; index < kMiddle) {
    with_constant<kMiddle, First>(index, use);
  } else {
    with_constant<Last, kMiddle>(index, use);
  }
}

// Pieces are PieceColumns of one strip: along the first strip, then along the next. With two `Parts`, the right half
// of a strip holds a second sum for each column of the left half, and an iteration has a piece of each.
template <class AccumulatorType, int PieceColumns, int Parts = 1>
struct StripWalk {
  using Accumulator = AccumulatorType;
  using Piece = warp::Strip<typename Accumulator::Sum, PieceColumns, Accumulator::kBlockStride>;
  static_assert(Accumulator::kColumns % (Parts * PieceColumns) == 0);

  static constexpr int kElementsPerAccess = 2, kRowsPerIteration = Piece::kRows;
  static constexpr int kPiecesPerStrip = Accumulator::kColumns / Parts / PieceColumns;
  static constexpr int kIterations = Accumulator::kStrips * kPiecesPerStrip;
  static constexpr int kScratchBytes = 0;

  // From the warp's first column to the piece's.
  static WARPGEMM_HOST_DEVICE constexpr int column(unsigned index) {
    return static_cast<int>(index % kPiecesPerStrip * Piece::kSpan);
  }

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, unsigned index) {
    return warp_origin.moved(static_cast<int>(index / kPiecesPerStrip * Accumulator::kStripStride), column(index));
  }

  // In place, for an `index` that the compiler knows.
  static WARPGEMM_HOST_DEVICE Piece& piece(Accumulator& sum, int index, int part = 0) {
    auto* pieces = reinterpret_cast<Piece*>(&sum.strips[index / kPiecesPerStrip]);
    return pieces[part * kPiecesPerStrip + index % kPiecesPerStrip];
  }

  template <int Part = 0>
  static WARPGEMM_HOST_DEVICE void copy_piece(Piece& to, Accumulator& sum, int index, char* /*scratch*/ = nullptr) {
    with_constant<kIterations>(index, [&](auto constant) {
      for (int i = 0; i < Piece::kValues; ++i) to.values[i] = piece(sum, constant.value, Part).values[i];
    });
  }
};

}  // namespace warpgemm::epilogue
