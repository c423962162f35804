// Stands in for the CUDA toolkit's headers under NVRTC: it defines the tensor map and the 16-bit types.
#pragma once

#include "warpgemm/arch/nvrtc/standard.h"

// NOLINTBEGIN
// The toolkit that built the library decides the alignment, and so where a kernel's parameters lie.
struct alignas(WARPGEMM_TENSOR_MAP_ALIGNMENT) CUtensorMap {
  char opaque[128];
};

// clang-format off
struct __half { std::uint16_t bits; };
struct __nv_bfloat16 { std::uint16_t bits; };
struct alignas(4) __half2 { __half x, y; };
struct alignas(4) __nv_bfloat162 { __nv_bfloat16 x, y; };
// clang-format on

inline float __half2float(__half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

inline float2 __half22float2(__half2 pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
inline float __bfloat162float(__nv_bfloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }

// Before Sm80, no instruction rounds two numbers at once, or rounds to bf16.
inline __half __float2half_rn(float value) {
  __half rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
}

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
#if __CUDA_ARCH__ >= 800
  __nv_bfloat16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  return rounded;
#else
  const unsigned bits = __float_as_uint(value);
  return {static_cast<std::uint16_t>(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

inline __half2 __floats2half2_rn(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return std::bit_cast<__half2>(pair);
#else
  return {__float2half_rn(first), __float2half_rn(second)};
#endif
}

inline __nv_bfloat162 __floats2bfloat162_rn(float first, float second) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return std::bit_cast<__nv_bfloat162>(pair);
#else
  return {__float2bfloat16_rn(first), __float2bfloat16_rn(second)};
#endif
}
// NOLINTEND
