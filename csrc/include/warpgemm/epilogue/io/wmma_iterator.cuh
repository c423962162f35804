// The subtile iterator for WMMA, whose accumulator can be read only through memory.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/wmma.cuh"
#include "warpgemm/epilogue/io/subtile_iterator.h"

namespace warpgemm::epilogue {

// An iteration stores one row of instructions to the warp's scratch, in `Layout`, and reads it back as a subtile.
template <class WarpShape, class InstructionShape, class Element, MatrixLayout Layout = MatrixLayout::RowMajor>
struct WmmaIterator {
  static_assert(WarpShape::kM % InstructionShape::kM == 0 && WarpShape::kN % InstructionShape::kN == 0);
  using Acc = AccOf<Element>;
  using InstructionCount = Shape<WarpShape::kM / InstructionShape::kM, WarpShape::kN / InstructionShape::kN>;

  static constexpr int kElementsPerAccess = 2, kFragmentsPerAccess = 1;
  static constexpr int kRowsPerIteration = InstructionShape::kM, kIterations = InstructionCount::kM,
                       kColumns = WarpShape::kN;
  using Fragment = warp::Fragment<Acc, WarpShape::kN, 8, kRowsPerIteration>;

  // Eight elements of padding spread the rows that a warp reads at once over the banks.
  static constexpr bool kByRows = Layout == MatrixLayout::RowMajor;
  static constexpr int kPitch = (kByRows ? WarpShape::kN : kRowsPerIteration) + 8;
  static constexpr int kScratchBytes = (kByRows ? kRowsPerIteration : WarpShape::kN) * kPitch * sizeof(Acc);

  static WARPGEMM_HOST_DEVICE constexpr int scratch_index(int row, int column) {
    return kByRows ? row * kPitch + column : column * kPitch + row;
  }

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, int index) {
    return warp_origin.moved(index * kRowsPerIteration, 0);
  }

  template <class Accumulator>
  static WARPGEMM_DEVICE void copy_subtile(Fragment& to, Accumulator& acc, int index, char* scratch) {
    Acc* const elements = reinterpret_cast<Acc*>(scratch);
    with_constant<kIterations>(index, [&](auto row) {
#pragma unroll
      for (int j = 0; j < InstructionCount::kN; j += kFragmentsPerAccess) {
        arch::WmmaStoreD<InstructionShape, Element, Layout>::issue(
            acc.fragments[row.value][j], elements + scratch_index(0, j * InstructionShape::kN), kPitch);
      }
    });
    __syncwarp();
    const int lane = arch::lane_id();
#pragma unroll
    for (int i = 0; i < Fragment::kValues; i += kElementsPerAccess) {
      const Acc* first = elements + scratch_index(Fragment::row(lane, i), Fragment::column(lane, i));
      const Two<Acc> pair = kByRows ? *reinterpret_cast<const Two<Acc>*>(first) : Two<Acc>{first[0], first[kPitch]};
      to.values[i] = pair.x;
      to.values[i + 1] = pair.y;
    }
    __syncwarp();  // before the next iteration overwrites the scratch
  }
};

}  // namespace warpgemm::epilogue
