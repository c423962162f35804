// A warp's tile of a product, without tensor cores: each lane multiplies its rows by its columns.
#pragma once

#include "warpgemm/arch/simt.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::warp {

template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class SimtTile;

template <class ElementType>
struct SimtPolicy {
  using Element = ElementType;
  using Instruction = arch::Fma<ElementType>;
  using Distance = Shape<1, 1>;
  static constexpr OpClass kOpClass = OpClass::Simt;

  template <int Rows, Major MajorDimension>
  using Layout = PaddedLayout<Rows, MajorDimension, kBytesOf<ElementType>>;
  template <class WarpShape, class LayoutA, class LayoutB>
  using Tile = SimtTile<WarpShape, SimtPolicy, LayoutA, LayoutB>;
};

// Lanes hold the accumulator elements that they would after mma.sync. So a read of A touches eight consecutive rows and
// one of B four alternate ones, and the padding puts each on its own banks. A swizzle would too, but its XORs take
// issue slots from the products.
template <class WarpShape, class Policy, class LayoutA, class LayoutB>
class SimtTile {
  using Instruction = typename Policy::Instruction;
  using Word = typename Instruction::Word;
  // A lane reads this much along K at a time. Wider reads would be fewer, but would hold more registers.
  static constexpr int kReadBytes = 8, kWords = kReadBytes / sizeof(Word);
  static constexpr int kBlockK = kWords * Instruction::Shape::kK;
  static constexpr int kLaneRows = WarpShape::kM / 8, kLaneColumns = WarpShape::kN / 4;

  struct alignas(kReadBytes) Vector {
    Word words[kWords];
  };

 public:
  using Accumulator = warp::Accumulator<AccOf<typename Instruction::Element>, WarpShape::kM / 16, WarpShape::kN, 16>;
  static constexpr int kKBlocks = LayoutA::kTileK / kBlockK;

  struct OperandFragments {
    Vector a[kLaneRows], b[kLaneColumns];
  };

  static WARPGEMM_HOST_DEVICE constexpr Position origin(int along_m, int along_n) {
    return {0, along_m * WarpShape::kM, along_n * WarpShape::kN};
  }

  WARPGEMM_DEVICE SimtTile(int row, int column, int lane)
      : offset_a_(LayoutA::offset(row + lane / 4, 0)), offset_b_(LayoutB::offset(column + lane % 4 * 2, 0)) {}

  WARPGEMM_DEVICE void load(OperandFragments& to, const char* a, const char* b, int k_block) const {
    const int k = k_block * kBlockK;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      to.a[i] = *reinterpret_cast<const Vector*>(a + offset_a_ + LayoutA::offset(i * 8, k));
#pragma unroll
    for (int j = 0; j < kLaneColumns; ++j) {
      to.b[j] = *reinterpret_cast<const Vector*>(b + offset_b_ + LayoutB::offset(j / 2 * 8 + j % 2, k));
    }
  }

  static WARPGEMM_DEVICE void multiply(Accumulator& acc, const OperandFragments& from) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          Instruction::issue(acc.fragments[i / 2].values[j / 2 * 4 + i % 2 * 2 + j % 2], from.a[i].words[word],
                             from.b[j].words[word]);
        }
      }
    }
  }

 private:
  int offset_a_, offset_b_;  // of the lane's first row and column
};

}  // namespace warpgemm::warp
