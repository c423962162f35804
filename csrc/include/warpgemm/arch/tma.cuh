// TMA: one thread asks the copy engine to move a box of a tensor between global and shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "warpgemm/arch/barrier.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// A box is named by the Position of its first element, with `column` along the contiguous dimension. Whatever part of
// it lies outside the tensor is read as zeros, and is not written.

WARPGEMM_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// clang-format off
#define WARPGEMM_TMA_LOAD(options, operands, ...)                                                   \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" options \
               " [%0], [%1, {%2, %3, %4}], [%5]" operands ";"                                        \
               ::"r"(to), "l"(&map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(barrier.address) __VA_OPT__(,) __VA_ARGS__ : "memory")
// clang-format on

// The whole box's bytes are counted on `barrier` when they have arrived. If `multicast` has a bit for each of several
// blocks of the cluster, the box is read once and delivered to the same address and barrier in each of them.
//
// With `evicts_first`, the data leaves L2 first, and so pushes out nothing that is still of use. Other loads carry no
// policy at all: with an explicit evict_normal, L2 no longer merges the requests of neighbouring SMs, which costs up to
// 40%.
WARPGEMM_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, Position box, Mbarrier barrier,
                              bool evicts_first = false, std::uint16_t multicast = 0) {
  if (evicts_first) {
    std::uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if (multicast == 0) {
      WARPGEMM_TMA_LOAD(".L2::cache_hint", ", %6", "l"(policy));
    } else {
      WARPGEMM_TMA_LOAD(".multicast::cluster.L2::cache_hint", ", %6, %7", "h"(multicast), "l"(policy));
    }
  } else if (multicast == 0) {
    WARPGEMM_TMA_LOAD("", "");
  } else {
    WARPGEMM_TMA_LOAD(".multicast::cluster", ", %6", "h"(multicast));
  }
}

#undef WARPGEMM_TMA_LOAD

// Prefetches a box into L2.
WARPGEMM_DEVICE void tma_prefetch(const CUtensorMap& map, Position box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(box.column),
               "r"(box.row), "r"(box.batch)
               : "memory");
}

// Each store is a group of its own, for wait_tma_stores_read to count.
WARPGEMM_DEVICE void tma_store(const CUtensorMap& map, Position box, SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      " cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(box.column), "r"(box.row), "r"(box.batch), "r"(from)
      : "memory");
}

// Waits until all but the last `Pending` of this thread's stores have finished reading shared memory.
template <int Pending>
WARPGEMM_DEVICE void wait_tma_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// The async-proxy fence: orders this thread's ordinary accesses to shared memory before those of TMA and wgmma. A
// barrier alone does not.
WARPGEMM_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace warpgemm::arch
