// mma.sync: one warp multiplies fragments that it holds in registers.
#pragma once

#include <cstdint>

#include "warpgemm/core/element.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// sum += a * b^T. A specialisation exports its shape and fragments, for a warp policy to build on.
template <class InstructionShape, class Element>
struct MmaSync {
  static_assert(sizeof(Element) == 0, "mma.sync has no form with this shape and element type");
};

#define WARPGEMM_MMA_SYNC_16X8X16(ElementType, ptx_type)                                            \
  template <>                                                                                       \
  struct MmaSync<Shape<16, 8, 16>, ElementType> {                                                   \
    using Shape = warpgemm::Shape<16, 8, 16>;                                                       \
    using Element = ElementType;                                                                    \
    static constexpr int kRegistersA = 4, kRegistersB = 2, kSums = 4;                               \
                                                                                                    \
    static WARPGEMM_DEVICE void issue(float* sum, const std::uint32_t* a, const std::uint32_t* b) { \
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ptx_type "." ptx_type                   \
                   ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
                   : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                         \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));             \
    }                                                                                               \
  };

WARPGEMM_MMA_SYNC_16X8X16(Float16, "f16")
WARPGEMM_MMA_SYNC_16X8X16(BFloat16, "bf16")

#undef WARPGEMM_MMA_SYNC_16X8X16

}  // namespace warpgemm::arch
