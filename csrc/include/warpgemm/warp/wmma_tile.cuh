// A warp's tile of a product, built from WMMA instructions.
#pragma once

#include "warpgemm/arch/convert.cuh"
#include "warpgemm/arch/wmma.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::warp {

template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class WmmaTile;

template <class InstructionShape, class ElementType>
struct WmmaPolicy {
  using Element = ElementType;
  // With K contiguous, A's M x K is row-major and B's K x N is column-major.
  using Instruction =
      arch::WmmaMultiply<InstructionShape, ElementType, MatrixLayout::RowMajor, MatrixLayout::ColumnMajor>;
  using Distance = Shape<1, 1>;
  static constexpr OpClass kOpClass = OpClass::WmmaTensorOp;

  template <int Rows, Major MajorDimension>
  using Layout = PaddedLayout<Rows, MajorDimension, kBytesOf<ElementType>>;
  template <class WarpShape, class LayoutA, class LayoutB>
  using Tile = WmmaTile<WarpShape, WmmaPolicy, LayoutA, LayoutB>;
};

template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class WmmaTile {
  using Instruction = typename Policy::Instruction;
  using InstructionShape = typename Instruction::Shape;
  using Element = typename Instruction::Element;
  using Stored = typename ElementTraits<Element>::Stored;
  static constexpr int kRows = WarpShape::kM / InstructionShape::kM, kColumns = WarpShape::kN / InstructionShape::kN;

 public:
  // Only WMMA knows which lane holds which element: epilogue::WmmaIterator reads them through shared memory.
  struct Accumulator {
    using Acc = AccOf<Element>;
    typename Instruction::FragmentC fragments[kRows][kColumns];
  };

  static constexpr int kKBlocks = LayoutA::kTileK / InstructionShape::kK;

  struct OperandFragments {
    typename Instruction::FragmentA a[kRows];
    typename Instruction::FragmentB b[kColumns];
  };

  static WARPGEMM_HOST_DEVICE constexpr Position origin(int along_m, int along_n) {
    return {0, along_m * WarpShape::kM, along_n * WarpShape::kN};
  }

  WARPGEMM_DEVICE WmmaTile(int row, int column, int /*lane*/)
      : offset_a_(LayoutA::offset(row, 0)), offset_b_(LayoutB::offset(column, 0)) {}

  WARPGEMM_DEVICE void load(OperandFragments& to, const char* a, const char* b, int k_block) const {
    using LoadA = arch::WmmaLoadA<InstructionShape, Element, MatrixLayout::RowMajor>;
    using LoadB = arch::WmmaLoadB<InstructionShape, Element, MatrixLayout::ColumnMajor>;
    load_each<LoadA, LayoutA>(to.a, a + offset_a_, InstructionShape::kM, k_block);
    load_each<LoadB, LayoutB>(to.b, b + offset_b_, InstructionShape::kN, k_block);
  }

  static WARPGEMM_DEVICE void multiply(Accumulator& acc, const OperandFragments& from) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) Instruction::issue(acc.fragments[i][j], from.a[i], from.b[j]);
    }
  }

 private:
  template <class Load, class Layout, int Count>
  static WARPGEMM_DEVICE void load_each(typename Load::Fragment (&to)[Count], const char* first, int rows,
                                        int k_block) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const char* from = first + Layout::offset(i * rows, k_block * InstructionShape::kK);
      Load::issue(to[i], reinterpret_cast<const Stored*>(from), Layout::kPitchBytes / sizeof(Stored));
      arch::round_operands<Element>(to[i].words);
    }
  }

  int offset_a_, offset_b_;
};

}  // namespace warpgemm::warp
