// A warp's tile of a product, built from mma.sync instructions on fragments that it loads with ldmatrix.
#pragma once

#include <bit>
#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/mma_sync.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::warp {

// What a warp tile is built from. `Distance` is how far apart a warp's adjacent instructions lie along M and N, counted
// in instructions. At 1 a warp's tile is solid; at 2, two warps take alternate instructions of a tile twice as large.
template <class InstructionType, class InterleavingDistance = Shape<1, 1>>
struct MmaSyncPolicy {
  using Instruction = InstructionType;
  using InstructionShape = typename Instruction::Shape;
  using Distance = InterleavingDistance;
};

// WarpShape is the warp's M x N; LayoutA and LayoutB are those of the block's tiles in shared memory.
template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class MmaSyncTile {
  using Instruction = typename Policy::Instruction;
  using InstructionShape = typename Policy::InstructionShape;
  using Distance = typename Policy::Distance;
  static constexpr int kRowStride = InstructionShape::kM * Distance::kM;
  static constexpr int kColumnStride = InstructionShape::kN * Distance::kN;

  // One ldmatrix fetches a block of 16 x 16: one fragment of A, or two of B.
  static constexpr int kBlock = 16;
  static constexpr int kBlocksA = WarpShape::kM / kBlock, kBlocksB = WarpShape::kN / kBlock;
  static_assert(InstructionShape::kM == kBlock && InstructionShape::kN * 2 == kBlock && InstructionShape::kK == kBlock);
  static_assert(std::has_single_bit(unsigned{kBlocksA * kBlocksB * Distance::kM * Distance::kN}),
                "Layout::advance needs a warp's origin and its steps in separate bits");

 public:
  using Accumulator = warp::Accumulator<kBlocksA, WarpShape::kN, kRowStride, kColumnStride>;

  // A stage's K is multiplied in slices of one instruction's depth.
  static constexpr int kSlices = LayoutA::kDepth / InstructionShape::kK;

  struct Fragments {
    std::uint32_t a[kBlocksA][4], b[kBlocksB][4];
  };

  // The first row and column, in the block's tile, of the warp that has these places along M and along N.
  static WARPGEMM_HOST_DEVICE constexpr Position origin(int along_m, int along_n) {
    return {0, along_m / Distance::kM * Distance::kM * WarpShape::kM + along_m % Distance::kM * InstructionShape::kM,
            along_n / Distance::kN * Distance::kN * WarpShape::kN + along_n % Distance::kN * InstructionShape::kN};
  }

  // `row` and `column` place the warp in the block's tile. The instruction wants the four 8x8 matrices of A's block in
  // the order down, then along K; and those of B's along K, then down.
  WARPGEMM_HOST_DEVICE MmaSyncTile(int row, int column, int lane)
      : offset_a_(matrix_line<LayoutA>(row + lane / 8 % 2 * 8, lane / 16 * 8, lane % 8)),
        offset_b_(matrix_line<LayoutB>(column + lane / 16 * kColumnStride, lane / 8 % 2 * 8, lane % 8)) {}

  // Where this lane points ldmatrix, in bytes from the start of the operand's tile.
  WARPGEMM_HOST_DEVICE int offset_a(int block, int slice) const {
    return LayoutA::advance(offset_a_, block * kRowStride, slice * kBlock);
  }
  WARPGEMM_HOST_DEVICE int offset_b(int block, int slice) const {
    return LayoutB::advance(offset_b_, block * 2 * kColumnStride, slice * kBlock);
  }

  WARPGEMM_DEVICE void load(Fragments& to, arch::SharedAddress a, arch::SharedAddress b, int slice) const {
#pragma unroll
    for (int i = 0; i < kBlocksA; ++i)
      arch::load_matrices<LayoutA::kMajor == Major::MN>(to.a[i], a + offset_a(i, slice));
#pragma unroll
    for (int j = 0; j < kBlocksB; ++j)
      arch::load_matrices<LayoutB::kMajor == Major::MN>(to.b[j], b + offset_b(j, slice));
  }

  static WARPGEMM_DEVICE void multiply(Accumulator& sum, const Fragments& from) {
#pragma unroll
    for (int j = 0; j < WarpShape::kN / InstructionShape::kN; ++j) {
#pragma unroll
      for (int step = 0; step < kBlocksA; ++step) {
        // Down one column and up the next: consecutive instructions always share an operand's registers.
        const int i = j % 2 == 0 ? step : kBlocksA - 1 - step;
        Instruction::issue(&sum.strips[i].values[j * Instruction::kSums], from.a[i],
                           &from.b[j / 2][j % 2 * Instruction::kRegistersB]);
      }
    }
  }

 private:
  // The offset of one of the eight lines of the 8x8 matrix at (row, k).
  template <class Layout>
  static WARPGEMM_HOST_DEVICE int matrix_line(int row, int k, int line) {
    return Layout::kMajor == Major::K ? Layout::offset(row + line, k) : Layout::offset(row, k + line);
  }

  int offset_a_, offset_b_;
};

}  // namespace warpgemm::warp
