// The element types, and their conversions to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"

namespace warpgemm {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

// Names for types that C++ lacks. tf32 lies in memory as fp32, and an instruction ignores its 13 lowest bits.
struct TFloat32 {};
struct Int4 {};
struct UInt4 {};
struct Bit {};

// `Pair` is two adjacent elements as one word; `pack` rounds to nearest.
template <class Element>
struct ElementTraits;

template <>
struct ElementTraits<Float16> {
  static constexpr DataType kType = DataType::Float16;
  using Pair = std::uint32_t;

  static WARPGEMM_DEVICE Pair pack(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const Pair&>(pair);
  }
  static WARPGEMM_DEVICE float2 unpack(Pair pair) { return __half22float2(reinterpret_cast<const __half2&>(pair)); }
};

template <>
struct ElementTraits<BFloat16> {
  static constexpr DataType kType = DataType::BFloat16;
  using Pair = std::uint32_t;

  static WARPGEMM_DEVICE Pair pack(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const Pair&>(pair);
  }
  static WARPGEMM_DEVICE float2 unpack(Pair pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
};

template <>
struct ElementTraits<float> {
  static constexpr DataType kType = DataType::Float32;
  using Pair = float2;

  static WARPGEMM_DEVICE Pair pack(float first, float second) { return {first, second}; }
  static WARPGEMM_DEVICE float2 unpack(Pair pair) { return pair; }
};

// Through the intrinsics, since PyTorch's build flags switch off the 16-bit types' conversion operators.
WARPGEMM_HOST_DEVICE float to_float(Float16 value) { return __half2float(value); }
WARPGEMM_HOST_DEVICE float to_float(BFloat16 value) { return __bfloat162float(value); }
WARPGEMM_HOST_DEVICE float to_float(float value) { return value; }

WARPGEMM_HOST_DEVICE void assign(Float16& to, float value) { to = __float2half_rn(value); }
WARPGEMM_HOST_DEVICE void assign(BFloat16& to, float value) { to = __float2bfloat16_rn(value); }
WARPGEMM_HOST_DEVICE void assign(float& to, float value) { to = value; }

}  // namespace warpgemm
