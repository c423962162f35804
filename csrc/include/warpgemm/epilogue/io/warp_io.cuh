// What the two ways to move an epilogue's operands share: where the warp's accumulator lies, and row reductions.
#pragma once

#include <type_traits>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// The type of a reduction's partial results.
template <class Reduce, class Acc>
struct PartialOf {
  using Type = Acc;
};
template <class Reduce, class Acc>
  requires std::is_class_v<typename Reduce::Partial>
struct PartialOf<Reduce, Acc> {
  using Type = typename Reduce::Partial;
};

// With `IsTransposed`, the accumulator's rows are the output's columns. Positions and extents are the accumulator's.
template <class Element, Epilogue AnyEpilogue, class Iterator, bool IsTransposed>
class WarpIo {
 public:
  using Fragment = typename Iterator::Fragment;
  using Result = ResultOf<Element>;
  using Acc = AccOf<Element>;

  WARPGEMM_DEVICE WarpIo(const Extent& output, Position warp_origin) : output_(output), origin_(warp_origin) {}

  WARPGEMM_DEVICE Position origin() const { return origin_; }

  WARPGEMM_DEVICE bool is_inside(int index) const {
    return Iterator::position(origin_, index).column < output_.columns;
  }

  WARPGEMM_DEVICE int first_column(int index) const {
    static_assert(!IsTransposed);
    return Iterator::position(origin_, index).column + Fragment::column(arch::unhoisted_lane_id(), 0);
  }

  // A lane folds in its values from left to right, carrying on from one subtile to the next. At the end of each run of
  // kReducedColumns, the four lanes of a row combine their results. So the order is the same in every kernel.
  template <class Reduction>
  WARPGEMM_DEVICE void reduce_rows(const Reduction& to, int index, const Fragment& fragment, auto function) {
    static_assert(!IsTransposed && Fragment::kSpan == Fragment::kColumns && Iterator::kColumns % kReducedColumns == 0,
                  "a row reduction needs each warp to hold whole runs of kReducedColumns adjacent columns");
    using Reduce = typename Reduction::Function;
    using Partial = typename PartialOf<Reduce, Acc>::Type;
    static_assert(sizeof(Partial) <= kPartialValues * sizeof(Acc));
    auto& partials = partials_[AnyEpilogue::Operands::template count<Reduction>(OperandKind::RowReduction)];
    // Otherwise two reductions would share their bounds and addresses, and keep them in registers all the while.
    const int lane = arch::unhoisted_lane_id();
    const Position at = Iterator::position(origin_, index);
    const int columns_left = output_.columns - at.column - Fragment::column(lane, 0);
#pragma unroll
    for (int i = 0; i < Fragment::kValues; i += 2) {
      const Position pair = at.moved(Fragment::row(lane, i), Fragment::column(lane, i));
      const int place_in_run = (at.column - origin_.column + Fragment::column(0, i)) % kReducedColumns;
      auto& partial = reinterpret_cast<Partial&>(partials[i % Fragment::kBlockValues / 2]);
      const auto own = [&](int j) {  // a select, where a branch for each value would be slow
        const Acc value = function(fragment.values[j]);
        return Partial(Fragment::column(0, j) < columns_left ? value : static_cast<Acc>(Reduce::kIdentity));
      };
      partial = Reduce()(place_in_run == 0 ? own(i) : Reduce()(partial, own(i)), own(i + 1));
      if (place_in_run != kReducedColumns - 8) continue;

      partial = Reduce()(partial, from_lane(partial, 1));
      partial = Reduce()(partial, from_lane(partial, 2));
      if (lane % 4 == 0 && pair.row < output_.rows && pair.column - place_in_run < output_.columns) {
        const Position run{pair.batch, pair.row, pair.column / kReducedColumns};
        if constexpr (std::is_class_v<Partial>) {
          *to.template at<decltype(partial.result())>(run) = partial.result();
        } else {
          *to.template at<Acc>(run) = partial;
        }
      }
      __syncwarp();
    }
  }

 protected:
  const Extent& output_;
  Position origin_;

 private:
  static constexpr int kReductions = AnyEpilogue::Operands::count(OperandKind::RowReduction), kPartialValues = 3;

  // That of the lane whose number differs by these bits.
  template <class Partial>
  static WARPGEMM_DEVICE Partial from_lane(Partial partial, int bits) {
    for (Acc& value : reinterpret_cast<Acc(&)[sizeof(Partial) / sizeof(Acc)]>(partial))
      value = __shfl_xor_sync(~0U, value, bits);
    return partial;
  }

  Acc partials_[kReductions > 0 ? kReductions : 1][2][kPartialValues];  // of the lane's two rows
};

}  // namespace warpgemm::epilogue
