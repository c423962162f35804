// mma.sync: one warp multiplies fragments that it holds in registers.
#pragma once

#include <cstdint>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// sum += a * b^T. A specialisation exports its shape and fragments, for a warp policy to build on.
template <class InstructionShape, class Element>
struct MmaSync {
  static_assert(sizeof(Element) == 0, "mma.sync has no form with this shape and element type");
};

// clang-format off
// The operands, by the number of registers in A's fragment; `s` and `w` are the constraints of a sum and of a word.
#define WARPGEMM_OPERANDS_4(s, w) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : s(sum[0]), s(sum[1]), s(sum[2]), s(sum[3]) : w(a[0]), w(a[1]), w(a[2]), w(a[3]), w(b[0]), w(b[1])
#define WARPGEMM_OPERANDS_2(s, w) " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
  : s(sum[0]), s(sum[1]), s(sum[2]), s(sum[3]) : w(a[0]), w(a[1]), w(b[0])
#define WARPGEMM_OPERANDS_1(s, w) " {%0, %1}, {%2}, {%3}, {%0, %1};" : s(sum[0]), s(sum[1]) : w(a[0]), w(b[0])

#define WARPGEMM_MMA_SYNC(ElementType, M, K, types, registers_a, s, w, From)                   \
  template <>                                                                                  \
  struct MmaSync<Shape<M, 8, K>, ElementType> {                                                \
    using Shape = warpgemm::Shape<M, 8, K>;                                                    \
    using Element = ElementType;                                                               \
    using Architecture = From;                                                                 \
    using Word = std::conditional_t<std::is_same_v<Element, double>, double, std::uint32_t>;   \
    static constexpr int kRegistersA = registers_a, kRegistersB = kRegistersA * 8 / (M);       \
                                                                                               \
    static WARPGEMM_DEVICE void issue(SumOf<Element>* sum, const Word* a, const Word* b) {     \
      asm volatile("mma.sync.aligned.m" #M "n8k" #K ".row.col." types WARPGEMM_OPERANDS_##registers_a(s, w)); \
    }                                                                                          \
  };

WARPGEMM_MMA_SYNC(Float16,     16,  8, "f32.f16.f16.f32",   2, "+f", "r", Sm75)
WARPGEMM_MMA_SYNC(std::int8_t,  8, 16, "s32.s8.s8.s32",     1, "+r", "r", Sm75)
WARPGEMM_MMA_SYNC(Float16,     16, 16, "f32.f16.f16.f32",   4, "+f", "r", Sm80)
WARPGEMM_MMA_SYNC(BFloat16,    16, 16, "f32.bf16.bf16.f32", 4, "+f", "r", Sm80)
WARPGEMM_MMA_SYNC(TFloat32,    16,  8, "f32.tf32.tf32.f32", 4, "+f", "r", Sm80)
WARPGEMM_MMA_SYNC(std::int8_t, 16, 32, "s32.s8.s8.s32",     4, "+r", "r", Sm80)
WARPGEMM_MMA_SYNC(double,       8,  4, "f64.f64.f64.f64",   1, "+d", "d", Sm80)
WARPGEMM_MMA_SYNC(double,      16,  8, "f64.f64.f64.f64",   4, "+d", "d", Sm90)
// clang-format on

#undef WARPGEMM_MMA_SYNC
#undef WARPGEMM_OPERANDS_4
#undef WARPGEMM_OPERANDS_2
#undef WARPGEMM_OPERANDS_1

}  // namespace warpgemm::arch
