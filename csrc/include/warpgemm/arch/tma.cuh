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

// How long L2 keeps what a load reads.
struct CachePolicy {
  std::uint64_t bits;

  // Data that is read once leaves first, so that it pushes out nothing that is still of use.
  static WARPGEMM_DEVICE CachePolicy of(bool is_read_once) {
    std::uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
    return {is_read_once ? first : normal};
  }
};

// The whole box's bytes are counted on `barrier` when they have arrived.
WARPGEMM_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, Position box, Mbarrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(barrier.address)
      : "memory");
}

// With several `Blocks`, the whole cluster, this reads once and delivers to the same address and barrier in each.
template <int Blocks>
WARPGEMM_DEVICE void tma_load(SharedAddress to, const CUtensorMap& map, Position box, Mbarrier barrier, CachePolicy policy) {
  if constexpr (Blocks == 1) {
    asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(barrier.address), "l"(policy.bits)
      : "memory");
  } else {
    asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
      "l"(&map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(barrier.address), "h"(std::uint16_t{(1 << Blocks) - 1}), "l"(policy.bits)
      : "memory");
  }
}

// Brings a box as far as L2.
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

// Orders this thread's ordinary accesses to shared memory before the copy engine's. A barrier alone does not.
WARPGEMM_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace warpgemm::arch
