// What the two ways to move an epilogue's operands share: where the warp's accumulator lies, and row reductions.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// With `IsTransposed`, the accumulator's rows are the output's columns. Positions and extents are the accumulator's.
template <class Element, Epilogue AnyEpilogue, class Iterator, bool IsTransposed>
class WarpIo {
 public:
  using Fragment = typename Iterator::Fragment;
  using Result = ResultOf<Element>;
  using Acc = AccOf<Element>;

  WARPGEMM_DEVICE WarpIo(const Extent& output, Position warp_origin) : output_(output), origin_(warp_origin) {}

  // A lane folds in its values from left to right, carrying on from one subtile to the next. At the end of each run of
  // kReducedColumns, the four lanes of a row combine their results. So the order is the same in every kernel.
  template <class Reduction>
  WARPGEMM_DEVICE void reduce_rows(const Reduction& to, int index, const Fragment& fragment, auto function) {
    static_assert(!IsTransposed && Fragment::kSpan == Fragment::kColumns && Iterator::kColumns % kReducedColumns == 0,
                  "a row reduction needs each warp to hold whole runs of kReducedColumns adjacent columns");
    using Reduce = typename Reduction::Function;
    Acc(&partials)[2] = partials_[AnyEpilogue::Operands::template count<Reduction>(OperandKind::RowReduction)];
    const int lane = arch::lane_id();
    const Position at = Iterator::position(origin_, index);
#pragma unroll
    for (int i = 0; i < Fragment::kValues; i += 2) {
      const Position pair = at.moved(Fragment::row(lane, i), Fragment::column(lane, i));
      const int place_in_run = (at.column - origin_.column + Fragment::column(0, i)) % kReducedColumns;
      Acc& partial = partials[i % Fragment::kBlockValues / 2];
      if (place_in_run == 0) partial = Reduce::kIdentity;
      if (pair.column < output_.columns) partial = Reduce()(partial, function(fragment.values[i]));
      if (pair.column + 1 < output_.columns) partial = Reduce()(partial, function(fragment.values[i + 1]));
      if (place_in_run != kReducedColumns - 8) continue;

      partial = Reduce()(partial, __shfl_xor_sync(~0U, partial, 1));
      partial = Reduce()(partial, __shfl_xor_sync(~0U, partial, 2));
      if (lane % 4 == 0 && pair.row < output_.rows && pair.column - place_in_run < output_.columns)
        *to.template at<Acc>({pair.batch, pair.row, pair.column / kReducedColumns}) = partial;
      __syncwarp();
    }
  }

 protected:
  const Extent& output_;
  Position origin_;

 private:
  static constexpr int kReductions = AnyEpilogue::Operands::count(OperandKind::RowReduction);
  Acc partials_[kReductions > 0 ? kReductions : 1][2];  // of the lane's two rows
};

}  // namespace warpgemm::epilogue
