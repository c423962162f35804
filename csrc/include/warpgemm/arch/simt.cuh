// One thread's multiply-add, as an instruction that a warp policy can build on.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/tags.h"
#include "warpgemm/core/element.cuh"

namespace warpgemm::arch {

// acc += the dot product of two words: one element of fp32 or fp64, two 16-bit ones widened to fp32, or four of int8.
template <class ElementType>
struct Fma {
  using Element = ElementType;
  using Architecture = Sm50;
  using Word = std::conditional_t<(kBytesOf<Element> >= 4), Element, std::uint32_t>;
  using Shape = warpgemm::Shape<1, 1, sizeof(Word) / kBytesOf<Element>>;

  static WARPGEMM_DEVICE void issue(AccOf<Element>& acc, Word a, Word b) {
    if constexpr (Shape::kK == 1) {
      acc = multiply_add(a, b, acc);
    } else if constexpr (Shape::kK == 2) {
      const float2 left = ElementTraits<Element>::unpack(a), right = ElementTraits<Element>::unpack(b);
      acc = fmaf(left.y, right.y, fmaf(left.x, right.x, acc));
    } else if constexpr (kCompiled<Element>.has_dp4a()) {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(acc) : "r"(a), "r"(b));
    } else {
#pragma unroll
      for (int shift = 0; shift < 32; shift += 8) {
        acc = multiply_add(int{static_cast<std::int8_t>(a >> shift)}, int{static_cast<std::int8_t>(b >> shift)}, acc);
      }
    }
  }
};

}  // namespace warpgemm::arch
