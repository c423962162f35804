// Which elements of an accumulator a thread holds. mma.sync and wgmma agree on this, and the SIMT tile and the WMMA
// epilogue follow them, so one epilogue serves all.
#pragma once

#include <type_traits>

#include "warpgemm/core/macros.h"

namespace warpgemm::warp {

// `Rows` (16 or 8) by `Columns` elements, spread over a warp. In each block of eight columns a lane holds two adjacent
// columns of every eighth row:
//
//            columns 0 1   2 3   4 5   6 7
//   row 0      lane   0     1     2     3      values 0 and 1
//   row 1             4     5     6     7
//   ...
//   row 8             0     1     2     3      values 2 and 3
//
// The blocks start `BlockStride` columns apart; where that is more than eight, other warps' blocks lie between them.
template <class AccType, int Columns, int BlockStride = 8, int Rows = 16>
struct Fragment {
  static_assert(Columns % 8 == 0 && (Rows == 8 || Rows == 16));
  using Acc = AccType;
  static constexpr int kRows = Rows, kColumns = Columns, kBlockValues = Rows / 4, kValues = Columns / 8 * kBlockValues;
  static constexpr int kBlockStride = BlockStride, kSpan = Columns / 8 * BlockStride;

  Acc values[kValues];

  static WARPGEMM_HOST_DEVICE constexpr int row(int lane, int value) { return lane / 4 + value % kBlockValues / 2 * 8; }
  static WARPGEMM_HOST_DEVICE constexpr int column(int lane, int value) {
    return value / kBlockValues * BlockStride + lane % 4 * 2 + value % 2;
  }
};

// A warp's share of a tile: `Fragments` fragments, one every `FragmentStride` rows.
template <class AccType, int Fragments, int Columns, int FragmentStride, int BlockStride = 8>
struct Accumulator {
  using Acc = AccType;
  static constexpr int kFragments = Fragments, kColumns = Columns, kFragmentStride = FragmentStride,
                       kBlockStride = BlockStride;

  Fragment<Acc, Columns, BlockStride> fragments[Fragments];

  template <class Other>
  using Of = Accumulator<Other, Fragments, Columns, FragmentStride, BlockStride>;
};

// The accumulator as an epilogue takes it: itself, or a copy of its integers as floats.
template <class Acc, class AnyAccumulator>
WARPGEMM_HOST_DEVICE decltype(auto) converted(AnyAccumulator& acc) {
  if constexpr (std::is_same_v<Acc, typename AnyAccumulator::Acc>) {
    return (acc);
  } else {
    typename AnyAccumulator::template Of<Acc> copy;
    WARPGEMM_UNROLL
    for (int fragment = 0; fragment < AnyAccumulator::kFragments; ++fragment) {
      WARPGEMM_UNROLL
      for (int i = 0; i < copy.fragments[0].kValues; ++i)
        copy.fragments[fragment].values[i] = acc.fragments[fragment].values[i];
    }
    return copy;
  }
}

}  // namespace warpgemm::warp
