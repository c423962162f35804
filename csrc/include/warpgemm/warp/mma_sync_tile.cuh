// A warp's tile of a product, built from mma.sync instructions.
#pragma once

#include <bit>
#include <cstdint>

#include "warpgemm/arch/convert.cuh"
#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/mma_sync.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::warp {

template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class MmaSyncTile;

// What a warp tile is built from. `Distance` is how far apart a warp's adjacent instructions lie along M and N, counted
// in instructions. At 1 a warp's tile is solid; at 2, two warps take alternate instructions of a tile twice as large.
template <class InstructionType, class InterleavingDistance = Shape<1, 1>>
struct MmaSyncPolicy {
  using Instruction = InstructionType;
  using InstructionShape = typename Instruction::Shape;
  using Element = typename Instruction::Element;
  using Distance = InterleavingDistance;
  static constexpr OpClass kOpClass = OpClass::TensorOp;

  template <int Rows, Major MajorDimension>
  using Layout = OperandLayout<Rows, MajorDimension, kBytesOf<typename Instruction::Element>>;
  template <class WarpShape, class LayoutA, class LayoutB>
  using Tile = MmaSyncTile<WarpShape, MmaSyncPolicy, LayoutA, LayoutB>;
};

// An 8-bit instruction whose results are scaled to `Half`.
template <class Instruction, class Half>
struct ScaledMmaPolicy : MmaSyncPolicy<Instruction> {
  using Element = Scaled<typename Instruction::Element, Half>;
};

// WarpShape is the warp's M x N; LayoutA and LayoutB are those of the block's tiles in shared memory.
template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class MmaSyncTile {
  using Instruction = typename Policy::Instruction;
  using InstructionShape = typename Policy::InstructionShape;
  using Distance = typename Policy::Distance;
  static constexpr int kRowStride = 16 * Distance::kM;
  static constexpr int kColumnStride = InstructionShape::kN * Distance::kN;

  using Element = typename Instruction::Element;
  using Word = typename Instruction::Word;

  // Fragments come in blocks of 16 rows by two halves of K, four words a lane: one fragment of A of the largest
  // instruction, or two of B. A smaller instruction takes a block in several goes.
  static constexpr int kBlock = 16, kHalfK = 4 * sizeof(Word) / kBytesOf<Element>;
  static constexpr int kBlocksA = WarpShape::kM / kBlock, kBlocksB = WarpShape::kN / kBlock;
  static constexpr bool kIsDouble = std::is_same_v<Element, double>;
  static_assert(InstructionShape::kM == kBlock || Distance::kM == 1, "rows interleave by sixteens");
  static_assert(kBytesOf<Element> == 2 || (LayoutA::kMajor == Major::K && LayoutB::kMajor == Major::K),
                "ldmatrix transposes only 16-bit elements");
  static_assert(std::has_single_bit(unsigned{kBlocksA * kBlocksB * Distance::kM * Distance::kN}),
                "Layout::advance needs a warp's origin and its steps in separate bits");

 public:
  using Accumulator = warp::Accumulator<AccOf<Element>, kBlocksA, WarpShape::kN, kRowStride, kColumnStride>;

  // A k-tile is multiplied in k-blocks, each as deep as one block of fragments.
  static constexpr int kKBlocks = LayoutA::kTileK / (2 * kHalfK);

  struct OperandFragments {
    Word a[kBlocksA][4], b[kBlocksB][4];
  };

  // The first row and column, in the block's tile, of the warp that has these indices along M and along N.
  static WARPGEMM_HOST_DEVICE constexpr Position origin(int along_m, int along_n) {
    return {0, along_m / Distance::kM * Distance::kM * WarpShape::kM + along_m % Distance::kM * InstructionShape::kM,
            along_n / Distance::kN * Distance::kN * WarpShape::kN + along_n % Distance::kN * InstructionShape::kN};
  }

  // `row` and `column` place the warp in the block's tile. The instruction wants the four 8x8 matrices of A's block in
  // the order down, then along K; and those of B's along K, then down.
  WARPGEMM_HOST_DEVICE MmaSyncTile(int row, int column, int lane)
      : offset_a_(kIsDouble ? own_doubles<LayoutA>(row, lane)
                            : matrix_line<LayoutA>(row + lane / 8 % 2 * 8, lane / 16 * kHalfK, lane % 8)),
        offset_b_(kIsDouble
                      ? own_doubles<LayoutB>(column, lane)
                      : matrix_line<LayoutB>(column + lane / 16 * kColumnStride, lane / 8 % 2 * kHalfK, lane % 8)) {}

  // Where this lane reads a block, in bytes from the start of the operand's tile.
  WARPGEMM_HOST_DEVICE int offset_a(int block, int k_block) const {
    return LayoutA::advance(offset_a_, block * kRowStride, k_block * kKBlockStride);
  }
  WARPGEMM_HOST_DEVICE int offset_b(int block, int k_block) const {
    return LayoutB::advance(offset_b_, block * 2 * kColumnStride, k_block * kKBlockStride);
  }

  WARPGEMM_DEVICE void load(OperandFragments& to, const char* a, const char* b, int k_block) const {
#pragma unroll
    for (int i = 0; i < kBlocksA; ++i) load_block<LayoutA, true>(to.a[i], a + offset_a(i, k_block));
#pragma unroll
    for (int j = 0; j < kBlocksB; ++j) load_block<LayoutB, false>(to.b[j], b + offset_b(j, k_block));
  }

  static WARPGEMM_DEVICE void multiply(Accumulator& acc, const OperandFragments& from) {
#pragma unroll
    for (int half = 0; half < 2; half += Instruction::kRegistersB) {
#pragma unroll
      for (int j = 0; j < WarpShape::kN / InstructionShape::kN; ++j) {
#pragma unroll
        for (int step = 0; step < WarpShape::kM; step += InstructionShape::kM) {
          // Down one column and up the next: consecutive instructions always share an operand's registers.
          const int row = j % 2 == 0 ? step : WarpShape::kM - InstructionShape::kM - step;
          const int i = row / kBlock, lower = row % kBlock / 8;
          Instruction::issue(&acc.fragments[i].values[j * 4 + lower * 2], &from.a[i][half * 2 + lower],
                             &from.b[j / 2][j % 2 * 2 + half]);
        }
      }
    }
  }

 private:
  // ldmatrix would split a double between lanes, so each lane reads its own. A sum may take K in any order that A and B
  // share: a lane takes four adjacent k of a stage, two in each k-block, which also keeps the reads off each other's
  // banks.
  static constexpr int kKBlockStride = kIsDouble ? 2 : 2 * kHalfK;

  template <class Layout>
  static WARPGEMM_HOST_DEVICE int own_doubles(int row, int lane) {
    return Layout::offset(row + lane / 4, lane % 4 * 4);
  }

  // The offset of one of the eight lines of ldmatrix's matrix at (row, k).
  template <class Layout>
  static WARPGEMM_HOST_DEVICE int matrix_line(int row, int k, int line) {
    return Layout::kMajor == Major::K ? Layout::offset(row + line, k) : Layout::offset(row, k + line);
  }

  template <class Layout, bool IsA>
  static WARPGEMM_DEVICE void load_block(Word (&to)[4], const char* from) {
    if constexpr (kIsDouble) {
      const double2 upper = *reinterpret_cast<const double2*>(from);
      const double2 lower = *reinterpret_cast<const double2*>(from + (IsA ? 8 : kColumnStride) * Layout::kLineBytes);
      to[0] = upper.x;
      to[1] = IsA ? lower.x : upper.y;
      to[2] = IsA ? upper.y : lower.x;
      to[3] = lower.y;
    } else {
      arch::load_matrices<Layout::kMajor == Major::MN>(to, arch::shared_address(from));
      arch::round_operands<Element>(to);
    }
  }

  int offset_a_, offset_b_;
};

}  // namespace warpgemm::warp
