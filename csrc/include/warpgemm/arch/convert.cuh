// Conversions that operands need on their way to an instruction.
#pragma once

#include "warpgemm/core/element.cuh"

namespace warpgemm::arch {

// Tensor cores truncate an fp32 word to tf32, which would bias every product towards zero. This rounds it first. Words
// of any other type pass as they are.
template <class Element, class Word, int Count>
WARPGEMM_DEVICE void round_operands(Word (&words)[Count]) {
  if constexpr (std::is_same_v<Element, TFloat32>) {
#pragma unroll
    for (Word& word : words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  }
}

}  // namespace warpgemm::arch
