// Thread, warp and cluster ids, and the instructions that control warps and grids.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/macros.h"
#include "warpgemm/core/shape.h"

// Whether this compilation pass has wgmma. A kernel that is compiled without its instructions traps.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPGEMM_HAS_SM90A 1
#else
#define WARPGEMM_HAS_SM90A 0
#endif

namespace warpgemm::arch {

// The architecture of this compilation pass; the host's pass counts as the oldest. For device code only. It is a
// template so that an `if constexpr` on it discards the other branch.
template <class Dependent>
#ifdef __CUDA_ARCH__
inline constexpr Features kCompiled = features_of(__CUDA_ARCH__ / 10);
#else
inline constexpr Features kCompiled = Sm50::kFeatures;
#endif

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

// An address in the block's shared memory, as instructions take it.
using SharedAddress = std::uint32_t;

WARPGEMM_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// The address of the same location in the shared memory of another block of the cluster.
WARPGEMM_DEVICE SharedAddress in_block(SharedAddress own, int rank) {
  SharedAddress remote;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(own), "r"(rank));
  return remote;
}

WARPGEMM_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kWarpSize); }

WARPGEMM_DEVICE int warp_in_group() { return static_cast<int>(threadIdx.x % kWarpgroupSize / kWarpSize); }

// The lane id, read anew each time: what is computed from it cannot be hoisted out of a loop, to hold registers there.
WARPGEMM_DEVICE int unhoisted_lane_id() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// The cluster's index in a one-dimensional grid, without a division. In a launch without clusters, each block is one.
WARPGEMM_DEVICE int cluster_id() {
  int id;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(id));
  return id;
}

WARPGEMM_DEVICE int cluster_count() {
  int count;
  asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
  return count;
}

// Read anew each time, as unhoisted_lane_id is.
WARPGEMM_DEVICE int cluster_size() {
  int size;
  asm volatile("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// The SM that the thread is on now. Ids need not be consecutive, and a preempted block may move.
WARPGEMM_DEVICE int sm_id() {
  int sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  return sm;
}

// Stops the kernel in a debugger.
WARPGEMM_DEVICE void breakpoint() { asm volatile("brkpt;"); }

// Tells the compiler that a value is the same across the warp, so that what follows from it (addresses, descriptors,
// branches) can live in uniform registers.
WARPGEMM_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// The whole warp must call it.
WARPGEMM_DEVICE int warp_id() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

// True in one lane of a converged warp, the same one each time. Unlike `lane == 0`, it lets ptxas issue TMA
// instructions without a loop over the active lanes.
WARPGEMM_DEVICE bool elect_one() {
  std::uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// The warp visibly reconverges afterwards. Without that, ptxas takes all later code for divergent, moves its uniform
// values into ordinary registers, and spills.
template <class Action>
WARPGEMM_DEVICE void by_one_lane(Action&& action) {
  if (elect_one()) action();
  __syncwarp();
}

// Emits nothing, but the compiler must finish computing the values before this point and may use them only after it.
template <class Value, int Count>
WARPGEMM_DEVICE void pin_registers(Value (&values)[Count]) {
#pragma unroll
  for (Value& value : values) {
    if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

WARPGEMM_DEVICE std::uint32_t pinned(std::uint32_t value) {
  asm volatile("" : "+r"(value)::"memory");
  return value;
}

// A warpgroup gives registers back to the block's pool, or takes from it.
template <int Count>
WARPGEMM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
WARPGEMM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// With programmatic dependent launch (PDL), from Sm90, a grid may start before the previous one in its stream has
// finished. This waits until that one's writes are visible, then lets the next grid start in turn. No global memory
// may be read or written before it, though some may be prefetched into L2, which sees every write.
WARPGEMM_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next grid start even before this one's wait has ended. That grid's own wait still covers the previous one,
// since this grid cannot finish before it. A short kernel calls this so that the product after it prefetches sooner.
WARPGEMM_DEVICE void pdl_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

WARPGEMM_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace warpgemm::arch
