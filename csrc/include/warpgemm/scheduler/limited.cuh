// Makes a scheduler obey a Problem's limits, which an earlier kernel has left in device memory. The grid is that of the
// whole problem, so the host need not wait to learn them.
#pragma once

#include <climits>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::scheduler {

template <template <class> class BaseOf, class Mainloop>
class Limited : public BaseOf<Mainloop> {
  using Base = BaseOf<Mainloop>;
  static constexpr int kTileK = Mainloop::OutputTile::kK;
  static_assert(Problem::kLimitStep % kTileK == 0);

 public:
  using Work = typename Base::Work;
  static constexpr bool kReadsMemory = true;

  struct Params : Base::Params {
    const int *row_limit, *k_limit;
  };

  // The blocks of a cluster split-K could not skip their tile, since they meet at its barriers.
  static bool accepts(const Problem& problem, SplitK split) {
    return split.cluster == 1 && !problem.a2 && Base::accepts(problem, split);
  }

  static Params make_params(const Problem& problem, SplitK split, int sm_count) {
    return {Base::make_params(problem, split, sm_count), problem.row_limit, problem.k_limit};
  }

  // By a whole warp. The base must give each of a block's tiles the same range of K.
  WARPGEMM_DEVICE explicit Limited(const Params& params)
      : Base(params), rows_(arch::uniform(read(params.row_limit))), k_range_(Base::k_range(Base::first())) {
    k_range_.count = arch::uniform(max(min(k_range_.count, read(params.k_limit) / kTileK - k_range_.first), 0));
  }

  WARPGEMM_DEVICE Work first() const { return past_skipped(Base::first()); }
  WARPGEMM_DEVICE Work next(Work work) const { return past_skipped(Base::next(work)); }
  WARPGEMM_DEVICE bool has(Work work) const { return rows_ > 0 && Base::has(work); }
  WARPGEMM_DEVICE KRange k_range(Work /*work*/) const { return k_range_; }

 private:
  static WARPGEMM_DEVICE int read(const int* limit) { return limit != nullptr ? *limit : INT_MAX; }

  // The blocks of a cluster load for each other, so they skip together.
  WARPGEMM_DEVICE Work past_skipped(Work work) const {
    while (has(work) && Base::cluster_origin(work).row >= rows_) work = Base::next(work);
    return work;
  }

  int rows_;
  KRange k_range_;
};

}  // namespace warpgemm::scheduler
