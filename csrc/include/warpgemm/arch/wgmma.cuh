// wgmma: a warpgroup multiplies tiles in shared memory, asynchronously, into registers.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/wgmma_widths.h"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// Tells wgmma where a swizzled operand lies. Addresses and offsets count units of 16 bytes.
struct MatrixDescriptor {
  std::uint32_t low;   // the address in bits 0-13, the leading byte offset (between panels) in bits 16-29
  std::uint32_t high;  // the stride byte offset (of eight lines) in bits 0-13, the swizzle mode in bits 30-31

  // The mask drops the block's rank, which an address carries in its high bits inside a cluster.
  static WARPGEMM_DEVICE MatrixDescriptor at(SharedAddress start, int panel_bytes, int line_bytes) {
    return {(start & 0x3ffff) >> 4 | static_cast<std::uint32_t>(panel_bytes >> 4) << 16,
            8 * line_bytes >> 4 | (line_bytes == 128 ? 1U : 2U) << 30};
  }

  WARPGEMM_DEVICE MatrixDescriptor advanced(int bytes) const { return {low + (bytes >> 4), high}; }
  WARPGEMM_DEVICE std::uint64_t bits() const { return std::uint64_t{high} << 32 | low; }
};

// Orders earlier accesses to the accumulators before the wgmma instructions that follow.
WARPGEMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

WARPGEMM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` committed groups are still running.
template <int Pending>
WARPGEMM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// As Wgmma's Element, it selects the form that takes A from registers.
template <class Half>
struct InRegisters {};

// acc = a * b^T + (accumulate ? acc : 0).
template <class InstructionShape, class Element>
struct Wgmma {
  static_assert(sizeof(Element) == 0, "wgmma has no form with this shape and element type");
};

// clang-format off
// What follows the flag that says whether to accumulate: signs of A and B, and for 16-bit types whether each is MN-major.
#define WARPGEMM_TAIL_HALF(transposes) ", 1, 1, " transposes
#define WARPGEMM_TAIL_FLOAT(transposes) ", 1, 1"
#define WARPGEMM_TAIL_INTEGER(transposes) ""

// `s` is an accumulator's constraint. The last three arguments name the operands that follow the accumulators.
#define WARPGEMM_DENSE(ElementType, depth, types, s, Tail, N, descriptors, accumulates, transposes)             \
  template <>                                                                                                   \
  struct Wgmma<Shape<64, N, depth>, ElementType> {                                                              \
    using Shape = warpgemm::Shape<64, N, depth>;                                                                \
    using Element = ElementType;                                                                                \
    static constexpr int kAccumulatorValues = (N) / 2;                                                                       \
                                                                                                                \
    template <Major MajorA, Major MajorB>                                                                       \
    static WARPGEMM_DEVICE void issue(AccOf<Element> (&acc)[kAccumulatorValues], MatrixDescriptor a, MatrixDescriptor b,     \
                                      bool accumulate) {                                                        \
      static_assert(kBytesOf<Element> == 2 || (MajorA == Major::K && MajorB == Major::K),                       \
                    "wgmma takes MN-major operands only of 16-bit types");                                      \
      asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulates ", 0;"                                          \
                   " wgmma.mma_async.sync.aligned.m64n" #N "k" #depth "." types                                 \
                   " {" WARPGEMM_NAMES_##N "}, " descriptors ", p" WARPGEMM_TAIL_##Tail(transposes) ";}"        \
                   : WARPGEMM_ACC_##N(s)                                                                       \
                   : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}), "n"(int{MajorA == Major::MN}),         \
                     "n"(int{MajorB == Major::MN}));                                                            \
    }                                                                                                           \
  };

// A holds two of every four k. In each four lanes, the pair that `Selector` names holds their indices: warp/packed_reader.cuh.
#define WARPGEMM_SPARSE(Half, types, N, descriptors, accumulates, indices)                                       \
  template <>                                                                                                   \
  struct Wgmma<Shape<64, N, 32>, Packed<Packing::Sparse, Half>> {                                               \
    template <int Selector>                                                                                     \
    static WARPGEMM_DEVICE void issue(float (&acc)[(N) / 2], MatrixDescriptor a, std::uint32_t metadata,        \
                                      MatrixDescriptor b, bool accumulate) {                                    \
      asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulates ", 0;"                                          \
                   " wgmma.mma_async.sp.sync.aligned.m64n" #N "k32." types                                      \
                   " {" WARPGEMM_NAMES_##N "}, " descriptors ", " indices ", p, 1, 1, 0, 0;}"                    \
                   : WARPGEMM_ACC_##N("+f")                                                                    \
                   : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}), "r"(metadata), "n"(Selector));         \
    }                                                                                                           \
  };

WARPGEMM_ALL_WIDTHS(WARPGEMM_DENSE, Float16,     16, "f32.f16.f16",   "+f", HALF)
WARPGEMM_ALL_WIDTHS(WARPGEMM_DENSE, BFloat16,    16, "f32.bf16.bf16", "+f", HALF)
WARPGEMM_COMMON_WIDTHS(WARPGEMM_DENSE, TFloat32,     8, "f32.tf32.tf32", "+f", FLOAT)
WARPGEMM_COMMON_WIDTHS(WARPGEMM_DENSE, std::int8_t, 32, "s32.s8.s8",     "+r", INTEGER)
WARPGEMM_COMMON_WIDTHS(WARPGEMM_DENSE, Float8E4M3,  32, "f32.e4m3.e4m3", "+f", FLOAT)
WARPGEMM_COMMON_WIDTHS(WARPGEMM_DENSE, Float8E5M2,  32, "f32.e5m2.e4m3", "+f", FLOAT)
WARPGEMM_COMMON_WIDTHS(WARPGEMM_SPARSE, Float16,  "f32.f16.f16")
WARPGEMM_COMMON_WIDTHS(WARPGEMM_SPARSE, BFloat16, "f32.bf16.bf16")

// A is in registers, which each warp holds as it would for mma.sync.
#define WARPGEMM_FROM_REGISTERS(Half, types, N, operands, accumulates)                                          \
  template <>                                                                                                   \
  struct Wgmma<Shape<64, N, 16>, InRegisters<Half>> {                                                           \
    static WARPGEMM_DEVICE void issue(float (&acc)[(N) / 2], const std::uint32_t* a, MatrixDescriptor b,        \
                                      bool accumulate) {                                                        \
      asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulates ", 0;"                                          \
                   " wgmma.mma_async.sync.aligned.m64n" #N "k16." types                                         \
                   " {" WARPGEMM_NAMES_##N "}, " operands ", p, 1, 1, 0;}"                                      \
                   : WARPGEMM_ACC_##N("+f")                                                                    \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}));          \
    }                                                                                                           \
  };

#define WARPGEMM_REGISTER_WIDTHS(Half, types)                                             \
  WARPGEMM_FROM_REGISTERS(Half, types,  16,       "{%8, %9, %10, %11}, %12",  "%13")      \
  WARPGEMM_FROM_REGISTERS(Half, types,  32,     "{%16, %17, %18, %19}, %20",  "%21")      \
  WARPGEMM_FROM_REGISTERS(Half, types,  64,     "{%32, %33, %34, %35}, %36",  "%37")      \
  WARPGEMM_FROM_REGISTERS(Half, types, 128,     "{%64, %65, %66, %67}, %68",  "%69")      \
  WARPGEMM_FROM_REGISTERS(Half, types, 256, "{%128, %129, %130, %131}, %132", "%133")

WARPGEMM_REGISTER_WIDTHS(Float16,  "f32.f16.f16")
WARPGEMM_REGISTER_WIDTHS(BFloat16, "f32.bf16.bf16")
// clang-format on

}  // namespace warpgemm::arch
