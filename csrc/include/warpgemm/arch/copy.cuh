// Moves between global memory, shared memory and registers that a warp makes itself: cp.async, ldmatrix and stmatrix.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"

namespace warpgemm::arch {

// Writes 16 bytes: the first `valid_bytes` from global memory, which is not read past them, and zeros for the rest.
// Before Sm80 there is no cp.async: the bytes pass through registers, and the copy is complete on return.
WARPGEMM_DEVICE void copy_async(char* to, const char* from, int valid_bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid_bytes)
               : "memory");
#else
  *reinterpret_cast<uint4*>(to) = valid_bytes == 16 ? *reinterpret_cast<const uint4*>(from) : uint4{};
#pragma unroll 1
  for (int i = 0; i < valid_bytes % 16; ++i) to[i] = from[i];
#endif
}

// The same to a SharedAddress, only from Sm80 on.
WARPGEMM_DEVICE void copy_async(SharedAddress to, const char* from, int valid_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid_bytes) : "memory");
}

// Copies all 16 bytes, and prefetches the rest of their 128-byte line into L2.
WARPGEMM_DEVICE void copy_async(char* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
#else
  copy_async(to, from, 16);
#endif
}

// Writes 4 bytes: the first `valid_bytes` from global memory, and zeros for the rest. Only from Sm80 on.
WARPGEMM_DEVICE void copy_word_async(SharedAddress to, const void* from, int valid_bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid_bytes) : "memory");
}

WARPGEMM_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `Pending` of this thread's committed groups are still in flight.
template <int Pending>
WARPGEMM_DEVICE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Loads four 8x8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i; lane l
// receives, in `to[i]`, elements 2 * (l % 4) and the next of row l / 4 of that matrix, or of its transpose.
template <bool Transpose>
WARPGEMM_DEVICE void load_matrices(std::uint32_t (&to)[4], SharedAddress row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// The same of two matrices, whose addresses lanes 0 to 15 give.
WARPGEMM_DEVICE void load_matrices(std::uint32_t (&to)[2], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row)
               : "memory");
}

// The inverse of load_matrices.
template <bool Transpose>
WARPGEMM_DEVICE void store_matrices(SharedAddress row, const std::uint32_t (&from)[4]) {
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

// 16 bytes of the shared memory of any block of the cluster.
WARPGEMM_DEVICE uint4 load_from_cluster(SharedAddress from) {
  uint4 words;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(from)
               : "memory");
  return words;
}

// 16 or 32 bits of shared memory.
template <int Bits>
WARPGEMM_DEVICE std::uint32_t load_shared(SharedAddress from) {
  std::uint32_t bits;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(from), "n"(Bits) : "memory");
  return bits;
}

}  // namespace warpgemm::arch
