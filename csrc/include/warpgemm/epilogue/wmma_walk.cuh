// The epilogue policy for WMMA, whose accumulator can be read only through memory.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/wmma.cuh"
#include "warpgemm/epilogue/walk.h"

namespace warpgemm::epilogue {

// An iteration stores one row of instructions to the warp's scratch, in `Layout`, and reads it back as a piece.
template <class WarpShape, class InstructionShape, class Element, MatrixLayout Layout = MatrixLayout::RowMajor>
struct WmmaWalk {
  static_assert(WarpShape::kM % InstructionShape::kM == 0 && WarpShape::kN % InstructionShape::kN == 0);
  using Sum = SumOf<Element>;
  using InstructionCount = Shape<WarpShape::kM / InstructionShape::kM, WarpShape::kN / InstructionShape::kN>;

  static constexpr int kElementsPerAccess = 2, kFragmentsPerAccess = 1;
  static constexpr int kRowsPerIteration = InstructionShape::kM, kIterations = InstructionCount::kM;
  using Piece = warp::Strip<Sum, WarpShape::kN, 8, kRowsPerIteration>;

  // Eight sums of padding spread the rows that a warp reads at once over the banks.
  static constexpr bool kByRows = Layout == MatrixLayout::RowMajor;
  static constexpr int kPitch = (kByRows ? WarpShape::kN : kRowsPerIteration) + 8;
  static constexpr int kScratchBytes = (kByRows ? kRowsPerIteration : WarpShape::kN) * kPitch * sizeof(Sum);

  static WARPGEMM_HOST_DEVICE constexpr int scratch_index(int row, int column) {
    return kByRows ? row * kPitch + column : column * kPitch + row;
  }

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, int index) {
    return warp_origin.moved(index * kRowsPerIteration, 0);
  }

  template <class Accumulator>
  static WARPGEMM_DEVICE void copy_piece(Piece& to, Accumulator& sum, int index, char* scratch) {
    Sum* const sums = reinterpret_cast<Sum*>(scratch);
    with_constant<kIterations>(index, [&](auto row) {
#pragma unroll
      for (int j = 0; j < InstructionCount::kN; j += kFragmentsPerAccess) {
        arch::WmmaStoreD<InstructionShape, Element, Layout>::issue(
            sum.fragments[row.value][j], sums + scratch_index(0, j * InstructionShape::kN), kPitch);
      }
    });
    __syncwarp();
    const int lane = arch::lane_id();
#pragma unroll
    for (int i = 0; i < Piece::kValues; i += kElementsPerAccess) {
      const Sum* first = sums + scratch_index(Piece::row(lane, i), Piece::column(lane, i));
      const Two<Sum> pair = kByRows ? *reinterpret_cast<const Two<Sum>*>(first) : Two<Sum>{first[0], first[kPitch]};
      to.values[i] = pair.x;
      to.values[i + 1] = pair.y;
    }
    __syncwarp();  // before the next iteration overwrites the scratch
  }
};

}  // namespace warpgemm::epilogue
