// Cuts a warp's accumulator into the subtiles that the epilogue moves to and from memory, one in each iteration. This
// iterator serves SIMT, mma.sync and wgmma; WmmaIterator has the same form.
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

// A subtile is SubtileColumns of one fragment. The order runs along the first fragment, then along the next. With two
// `Accumulators`, the first is the left half of each fragment, and the second is the right half.
template <class AccumulatorType, int SubtileColumns, int Accumulators = 1>
struct SubtileIterator {
  using Accumulator = AccumulatorType;
  using Fragment = warp::Fragment<typename Accumulator::Acc, SubtileColumns, Accumulator::kBlockStride>;
  static_assert(Accumulator::kColumns % (Accumulators * SubtileColumns) == 0);

  static constexpr int kElementsPerAccess = 2, kRowsPerIteration = Fragment::kRows;
  static constexpr int kColumns = Accumulator::kColumns / Accumulators,
                       kSubtilesPerFragment = kColumns / SubtileColumns;
  static constexpr int kIterations = Accumulator::kFragments * kSubtilesPerFragment;
  static constexpr int kAccumulators = Accumulators, kScratchBytes = 0;

  // From the warp's first column to the subtile's.
  static WARPGEMM_HOST_DEVICE constexpr int column(unsigned index) {
    return static_cast<int>(index % kSubtilesPerFragment * Fragment::kSpan);
  }

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, unsigned index) {
    return warp_origin.moved(static_cast<int>(index / kSubtilesPerFragment * Accumulator::kFragmentStride),
                             column(index));
  }

  // In place, for an `index` that the compiler knows.
  static WARPGEMM_HOST_DEVICE Fragment& subtile(Accumulator& acc, int index, int which = 0) {
    auto* subtiles = reinterpret_cast<Fragment*>(&acc.fragments[index / kSubtilesPerFragment]);
    return subtiles[which * kSubtilesPerFragment + index % kSubtilesPerFragment];
  }

  template <int Which = 0>
  static WARPGEMM_HOST_DEVICE void copy_subtile(Fragment& to, Accumulator& acc, int index,
                                                char* /*scratch*/ = nullptr) {
    with_constant<kIterations>(index, [&](auto constant) {
      for (int i = 0; i < Fragment::kValues; ++i) to.values[i] = subtile(acc, constant.value, Which).values[i];
    });
  }
};

}  // namespace warpgemm::epilogue
