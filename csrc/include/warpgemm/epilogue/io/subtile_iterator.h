// Cuts a warp's accumulator into the subtiles that the epilogue moves to and from memory, one in each iteration. This
// iterator serves SIMT, mma.sync and wgmma; WmmaIterator has the same form.
#pragma once

#include "warpgemm/core/dispatch.h"
#include "warpgemm/core/shape.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::epilogue {

// A subtile is SubtileColumns of one fragment. The order runs along the first fragment, then along the next. With two
// `Accumulators`, the first is the left half of each fragment, and the second is the right half.
template <class AccumulatorType, int SubtileColumns, int Accumulators = 1>
struct SubtileIterator {
  using Accumulator = AccumulatorType;
  using Fragment = warp::Fragment<typename Accumulator::Acc, SubtileColumns, Accumulator::kBlockStride>;
  static_assert(Accumulator::kColumns % (Accumulators * SubtileColumns) == 0);

  static constexpr int kColumns = Accumulator::kColumns / Accumulators,
                       kSubtilesPerFragment = kColumns / SubtileColumns;
  static constexpr int kIterations = Accumulator::kFragments * kSubtilesPerFragment;
  static constexpr int kRows = Accumulator::kFragments * Accumulator::kFragmentStride;
  static constexpr int kAccumulators = Accumulators, kScratchBytes = 0;
  static constexpr bool kHasRuntimeColumns = false;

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

// For an accumulator whose number of columns is known only at run time. The order runs down each column of subtiles, so
// that those in use come first. With two `Accumulators`, they are its two fragments.
template <class AccumulatorType, int SubtileColumns, int Accumulators = 1>
struct ColumnMajorIterator {
  using Accumulator = AccumulatorType;
  using Fragment = warp::Fragment<typename Accumulator::Acc, SubtileColumns>;

  static constexpr int kAccumulators = Accumulators, kFragments = Accumulator::kFragments / Accumulators;
  static constexpr int kRows = kFragments * Accumulator::kFragmentStride, kColumns = Accumulator::kColumns;
  static constexpr int kIterations = kFragments * kColumns / SubtileColumns;
  static constexpr bool kHasRuntimeColumns = true;

  static WARPGEMM_HOST_DEVICE constexpr Position position(Position warp_origin, unsigned index) {
    return warp_origin.moved(static_cast<int>(index % kFragments * Accumulator::kFragmentStride),
                             static_cast<int>(index / kFragments * SubtileColumns));
  }

  static WARPGEMM_HOST_DEVICE Fragment& subtile(Accumulator& acc, int index, int which = 0) {
    return reinterpret_cast<Fragment*>(&acc.fragments[which * kFragments + index % kFragments])[index / kFragments];
  }
};

}  // namespace warpgemm::epilogue
