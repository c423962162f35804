// mma.sync: one warp multiplies fragments that it holds in registers.
#pragma once

#include <cstdint>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// acc += a * b^T. A specialisation exports its shape and fragments, for a warp policy to build on.
template <class InstructionShape, class Element>
struct MmaSync {
  static_assert(sizeof(Element) == 0, "mma.sync has no form with this shape and element type");
};

// clang-format off
// The operands, by the number of registers in A's fragment; `s` and `w` are the constraints of an accumulator and of a word.
#define WARPGEMM_OPERANDS_4(s, w) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
  : s(acc[0]), s(acc[1]), s(acc[2]), s(acc[3]) : w(a[0]), w(a[1]), w(a[2]), w(a[3]), w(b[0]), w(b[1])
#define WARPGEMM_OPERANDS_2(s, w) " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
  : s(acc[0]), s(acc[1]), s(acc[2]), s(acc[3]) : w(a[0]), w(a[1]), w(b[0])
#define WARPGEMM_OPERANDS_1(s, w) " {%0, %1}, {%2}, {%3}, {%0, %1};" : s(acc[0]), s(acc[1]) : w(a[0]), w(b[0])

#define WARPGEMM_MMA_SYNC(ElementType, M, K, types, registers_a, s, w, From)                   \
  template <>                                                                                  \
  struct MmaSync<Shape<M, 8, K>, ElementType> {                                                \
    using Shape = warpgemm::Shape<M, 8, K>;                                                    \
    using Element = ElementType;                                                               \
    using Architecture = From;                                                                 \
    using Word = std::conditional_t<std::is_same_v<Element, double>, double, std::uint32_t>;   \
    static constexpr int kRegistersA = registers_a, kRegistersB = kRegistersA * 8 / (M);       \
                                                                                               \
    static WARPGEMM_DEVICE void issue(AccOf<Element>* acc, const Word* a, const Word* b) {     \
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

// The tensor cores add fp8 products in fewer bits than fp32 has. So each instruction starts from zero, and its results are
// added to the accumulator separately.
#define WARPGEMM_MMA_FLOAT8(ElementType, types)                                                \
  template <>                                                                                  \
  struct MmaSync<Shape<16, 8, 32>, ElementType> {                                              \
    using Shape = warpgemm::Shape<16, 8, 32>;                                                  \
    using Element = ElementType;                                                               \
    using Architecture = Sm89;                                                                 \
    using Word = std::uint32_t;                                                                \
    static constexpr int kRegistersA = 4, kRegistersB = 2;                                     \
                                                                                               \
    static WARPGEMM_DEVICE void issue(float* total, const Word* a, const Word* b) {            \
      float acc[4] = {};                                                                       \
      asm volatile("mma.sync.aligned.m16n8k32.row.col." types WARPGEMM_OPERANDS_4("+f", "r")); \
      for (int i = 0; i < 4; ++i) total[i] += acc[i];                                          \
    }                                                                                          \
  };

WARPGEMM_MMA_FLOAT8(Float8E4M3, "f32.e4m3.e4m3.f32")
WARPGEMM_MMA_FLOAT8(Float8E5M2, "f32.e5m2.e4m3.f32")

// A holds two of every four k. The first two of each four lanes hold their indices: warp/packed_reader.cuh.
#define WARPGEMM_MMA_SPARSE(Half, types)                                                                     \
  template <>                                                                                                \
  struct MmaSync<Shape<16, 8, 32>, Packed<Packing::Sparse, Half>> {                                          \
    using Shape = warpgemm::Shape<16, 8, 32>;                                                                \
    using Architecture = Sm80;                                                                               \
    using Word = std::uint32_t;                                                                              \
                                                                                                             \
    static WARPGEMM_DEVICE void issue(float* acc, const Word* a, Word metadata, const Word* b) {             \
      asm volatile(WARPGEMM_MMA_SP ".sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3},"              \
                   " {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"                        \
                   : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                  \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), \
                     "r"(metadata));                                                                         \
    }                                                                                                        \
  };

// Our indices are in ascending order. Saying so is faster on later GPUs, where the compiler knows how.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define WARPGEMM_MMA_SP "mma.sp::ordered_metadata"
#else
#define WARPGEMM_MMA_SP "mma.sp"
#endif

WARPGEMM_MMA_SPARSE(Float16,  "f32.f16.f16.f32")
WARPGEMM_MMA_SPARSE(BFloat16, "f32.bf16.bf16.f32")
// clang-format on

#undef WARPGEMM_MMA_FLOAT8
#undef WARPGEMM_MMA_SP
#undef WARPGEMM_MMA_SPARSE
#undef WARPGEMM_MMA_SYNC
#undef WARPGEMM_OPERANDS_4
#undef WARPGEMM_OPERANDS_2
#undef WARPGEMM_OPERANDS_1

}  // namespace warpgemm::arch
