// What a tile scheduler is: it decides which output tiles a block computes, and which part of K for each.
#pragma once

#include <concepts>

#include "warpgemm/core/problem.h"
#include "warpgemm/scheduler/l2_policy.h"

namespace warpgemm::scheduler {

// A run of consecutive k-tiles.
struct KRange {
  int first, count;

  // One of `parts` nearly equal parts of it; the first ones are the longer.
  [[nodiscard]] WARPGEMM_HOST_DEVICE KRange part(int index, int parts) const {
    const int each = count / parts, longer = count - (each * parts);
    return {first + (index * each) + (index < longer ? index : longer), each + (index < longer ? 1 : 0)};
  }
};

// On the host, a scheduler turns its own `Arguments` into `Params` and a grid. On the device, every warp role builds
// one from the Params and walks the same sequence of `Work`, so the roles need not talk to each other about it:
//
//   for (auto work = scheduler.first(); scheduler.has(work); work = scheduler.next(work))
//
// `next` and `k_range` must also accept Work that lies past the end. Tiles may differ in their k_range.
template <class Type>
concept TileScheduler = requires(const Type scheduler, typename Type::Params params, typename Type::Work work,
                                 const Problem& problem, typename Type::Arguments arguments) {
  // If so, it is built only after the PDL wait, and the first tile's operands are not prefetched.
  { Type::kReadsMemory } -> std::convertible_to<bool>;
  { Type::accepts(problem, arguments) } -> std::same_as<bool>;
  params = Type::make_params(problem, arguments, /*sm_count=*/1);
  { params.grid } -> std::convertible_to<Grid>;

  Type(params);
  work = scheduler.first();
  { work == work } -> std::same_as<bool>;
  work = scheduler.next(work);
  { scheduler.has(work) } -> std::same_as<bool>;
  { scheduler.origin(work) } -> std::same_as<Position>;
  { scheduler.k_range(work) } -> std::same_as<KRange>;
};

// A scheduler says where a tile's operands lie only if that does not follow from its place in the output.
template <TileScheduler Scheduler>
WARPGEMM_DEVICE OperandOrigins operands_of(const Scheduler& scheduler, typename Scheduler::Work work) {
  if constexpr (requires { scheduler.operands(work); }) {
    return scheduler.operands(work);
  } else {
    return OperandOrigins::of(scheduler.origin(work));
  }
}

// Of the k-tiles of one operand, every `stride`-th from the `first`.
struct PrefetchShare {
  int first, stride;
};

// What the Hopper kernel needs beyond that. The blocks of a cluster either take adjacent tiles and multicast an
// operand, or split the K of one tile.
template <class Type>
concept ClusterTileScheduler = TileScheduler<Type> && requires(const Type scheduler, typename Type::Params params) {
  { params.l2 } -> std::convertible_to<L2Policy>;
  { Type::splits_in_cluster() } -> std::same_as<bool>;
  { scheduler.cluster_size() } -> std::same_as<int>;
  { scheduler.rank() } -> std::same_as<int>;
  requires Type::kReadsMemory || requires {
    { scheduler.share_of_a(Position{}) } -> std::same_as<PrefetchShare>;
    { scheduler.share_of_b(Position{}) } -> std::same_as<PrefetchShare>;
  };
};

}  // namespace warpgemm::scheduler
