// Barriers: mbarriers in shared memory, named barriers among some warps, and the cluster's barrier.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"

namespace warpgemm::arch {

// A phase completes when its arrivals, and the bytes that they announced, are all in. Waiters name a phase by its
// parity alone, so none may fall two phases behind. On a new barrier, parity 1 counts as complete.
struct Mbarrier {
  static constexpr int kBytes = 8;

  SharedAddress address;

  // Barriers lie in arrays.
  WARPGEMM_DEVICE Mbarrier operator[](int index) const { return {address + index * kBytes}; }

  WARPGEMM_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  WARPGEMM_DEVICE void arrive(bool predicate) const {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address),
                 "r"(int{predicate})
                 : "memory");
  }

  WARPGEMM_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives once all of this thread's earlier cp.async copies have. That counts among the arrivals given to `init`.
  WARPGEMM_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Where the predicate holds, arrives on the barrier at this address in a block of the cluster, which may be its own.
  WARPGEMM_DEVICE void arrive_in_block(int rank, bool predicate) const {
    asm volatile(
        "{.reg .pred p; .reg .b32 remote; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 remote, %0, %1;"
        " @p mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(address),
        "r"(rank), "r"(int{predicate})
        : "memory");
  }

  // Sleeps until the phase completes, or for a time that the hardware limits.
  WARPGEMM_DEVICE bool try_wait(int parity) const {
    std::uint32_t done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(address), "r"(parity)
                 : "memory");
    return done != 0;
  }

  WARPGEMM_DEVICE void wait(int parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes initialised mbarriers visible to the cluster, at its next barrier.
WARPGEMM_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Every thread of the cluster arrives, and then waits. This orders no memory access by itself: the form that does
// fences the whole GPU, and takes most of a microsecond.
WARPGEMM_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
WARPGEMM_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Before arriving: lets the cluster read what this thread has written to its own block's shared memory.
WARPGEMM_DEVICE void fence_for_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
}

// A barrier among some of a block's warps. `id` is from 0 to 15; a warp that only arrives goes on at once.
template <int Threads>
WARPGEMM_DEVICE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

// For a number of threads that is known only at run time.
WARPGEMM_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int Threads>
WARPGEMM_DEVICE void arrive_threads(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}

// The delay-injection policy of a normal kernel. The stress test substitutes one that sleeps at random at every
// `pause`, and traps on a wait that does not end.
struct NoDelays {
  static WARPGEMM_DEVICE void pause() {}
  static WARPGEMM_DEVICE void wait(Mbarrier barrier, int parity) { barrier.wait(parity); }
};

}  // namespace warpgemm::arch
