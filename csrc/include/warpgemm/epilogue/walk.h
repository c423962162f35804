// The policy that cuts a warp's accumulator into the pieces that the epilogue moves to and from memory.
#pragma once

#include "warpgemm/core/shape.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::epilogue {

// Pieces are PieceColumns of one strip: along the first strip, then along the next.
template <class AccumulatorType, int PieceColumns>
struct StripWalk {
  using Accumulator = AccumulatorType;
  using Piece = warp::Strip<PieceColumns, Accumulator::kBlockStride>;
  static_assert(Accumulator::kColumns % PieceColumns == 0);

  static constexpr int kPiecesPerStrip = Accumulator::kColumns / PieceColumns;
  static constexpr int kPieces = Accumulator::kStrips * kPiecesPerStrip;

  // From the warp's first column to the piece's.
  static WARPGEMM_HOST_DEVICE constexpr int column(unsigned index) {
    return static_cast<int>(index % kPiecesPerStrip * Piece::kSpan);
  }

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, unsigned index) {
    return warp_origin.moved(static_cast<int>(index / kPiecesPerStrip * Accumulator::kStripStride), column(index));
  }

  // `index` must be known to the compiler: registers cannot be indexed at run time.
  static WARPGEMM_HOST_DEVICE Piece& piece(Accumulator& sum, int index) {
    return reinterpret_cast<Piece*>(&sum.strips[index / kPiecesPerStrip])[index % kPiecesPerStrip];
  }

  // For an index known only at run time: bisects to a branch in which it is a constant.
  template <int First = 0, int Last = kPieces>
  static WARPGEMM_HOST_DEVICE void copy_piece(Piece& to, Accumulator& sum, int index) {
    if constexpr (Last - First == 1) {
      for (int i = 0; i < Piece::kValues; ++i) to.values[i] = piece(sum, First).values[i];
    } else if (constexpr int kMiddle = (First + Last) / 2; index < kMiddle) {
      copy_piece<First, kMiddle>(to, sum, index);
    } else {
      copy_piece<kMiddle, Last>(to, sum, index);
    }
  }
};

}  // namespace warpgemm::epilogue
