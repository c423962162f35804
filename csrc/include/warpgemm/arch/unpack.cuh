// Turns small integers into pairs of 16-bit floats without a conversion instruction, which would be eight times slower.
//
// At a large enough power of two, a float's lowest bit is worth exactly one. An integer written into the low bits of
// that number is so added to it, and one exact subtraction takes the number away again.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/core/element.cuh"
#include "warpgemm/core/packing.h"

namespace warpgemm::arch {

// (bits & Mask) ^ flipped, which the compiler would make two instructions.
template <std::uint32_t Mask>
WARPGEMM_DEVICE std::uint32_t mask_and_flip(std::uint32_t bits, std::uint32_t flipped) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, (0xf0 & 0xcc) ^ 0xaa;" : "=r"(result) : "r"(bits), "n"(Mask), "r"(flipped));
  return result;
}

// Each digit of `indices` names a byte: 0 to 3 of `low`, or 4 to 7 of `high`.
WARPGEMM_DEVICE std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t indices) {
  std::uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(indices));
  return result;
}

template <class Half>
class Unpack {
  static constexpr bool kIsFp16 = std::is_same_v<Half, Float16>;
  static constexpr std::uint32_t kBase = kIsFp16 ? 0x64006400 : 0x43004300;  // twice 1024, or twice 128
  using Halves = std::conditional_t<kIsFp16, __half2, __nv_bfloat162>;

  static WARPGEMM_DEVICE Halves halves(std::uint32_t bits) { return reinterpret_cast<const Halves&>(bits); }
  static WARPGEMM_DEVICE std::uint32_t bits(Halves pair) { return reinterpret_cast<const std::uint32_t&>(pair); }

 public:
  // The signed bytes 0 and 2 of a word. bf16 has room for seven bits, so the sign goes into what is subtracted.
  static WARPGEMM_DEVICE std::uint32_t bytes(std::uint32_t word) {
    if constexpr (kIsFp16) {
      constexpr std::uint32_t kOffset = kBase | 0x00800080;
      return bits(__hsub2(halves(mask_and_flip<0x00ff00ff>(word, kOffset)), halves(kOffset)));
    } else {
      return bits(
          __hsub2(halves(mask_and_flip<0x007f007f>(word, kBase)), halves(mask_and_flip<0x00800080>(word, kBase))));
    }
  }

  // For the group that a word of metadata describes.
  WARPGEMM_DEVICE Unpack(std::uint32_t metadata, Packing packing)
      : zero_(packing == Packing::Int4 ? pick_bytes(metadata, kBase, 0x5050) : bytes(pick_bytes(metadata, 0, 0))) {
    const float scale = __uint_as_float(metadata & ~packed::kZeroPointMask);
    scale_ = ElementTraits<Half>::pack(scale, scale);
  }

  // The numbers at bits 4 j and 4 j + 16 of a word, less the zero point, times the scale.
  WARPGEMM_DEVICE std::uint32_t int4_pair(std::uint32_t word, int j) const {
    return scaled(mask_and_flip<0x000f000f>(word >> 4 * j, kBase));
  }

  // The same for the signed bytes 0 and 2. Even bf16 holds the difference of two bytes exactly.
  WARPGEMM_DEVICE std::uint32_t int8_pair(std::uint32_t word) const { return scaled(bytes(word)); }

 private:
  WARPGEMM_DEVICE std::uint32_t scaled(std::uint32_t pair) const {
    return bits(__hmul2(__hsub2(halves(pair), halves(zero_)), halves(scale_)));
  }

  std::uint32_t zero_, scale_;
};

}  // namespace warpgemm::arch
