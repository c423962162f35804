// The element types, the types of their accumulators, and conversions between the two.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"
#include "warpgemm/core/scalar.h"

namespace warpgemm {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

// Names for types that C++ lacks. tf32 lies in memory as fp32, and an instruction ignores its 13 lowest bits.
struct TFloat32 {};
struct Int4 {};
struct UInt4 {};
struct Bit {};
struct Float8E4M3 {};
struct Float8E5M2 {};  // as A; B is then Float8E4M3

// A product of 16-bit elements with a packed B.
template <Packing How, class Half>
struct Packed {};

// A product of 8-bit elements, whose epilogue scales the accumulator to 16-bit results.
template <class Narrow, class Half>
struct Scaled {};

// A product of e4m3 elements, whose main loop scales the sum of each 128 k.
template <class Half>
struct BlockScaled {};

template <class Element>
inline constexpr Packing kPackingOf = Packing::None;
template <Packing How, class Half>
inline constexpr Packing kPackingOf<Packed<How, Half>> = How;
template <class Half>
inline constexpr Packing kPackingOf<BlockScaled<Half>> = Packing::Float8Blocks;

template <class Element>
inline constexpr bool kIsBlockScaled = kPackingOf<Element> == Packing::Float8Blocks;

// An instruction takes a sparse operand, or one in registers, only as its A. So with a packed B the operands are
// swapped, and the accumulator is transposed.
template <class Element>
inline constexpr bool kIsPacked = kPackingOf<Element> != Packing::None && !kIsBlockScaled<Element>;

template <class Element>
inline constexpr bool kIsScaled = kIsBlockScaled<Element>;
template <class Narrow, class Half>
inline constexpr bool kIsScaled<Scaled<Narrow, Half>> = true;

template <class Element>
inline constexpr bool kIsFloat8 = std::is_same_v<Element, Float8E4M3> || std::is_same_v<Element, Float8E5M2>;

// `Stored` is an operand in memory, `Acc` an accumulator, and `Result` an output or a bias. `Pair` is two adjacent
// results, moved as one; `pack` rounds to nearest.
template <class Element>
struct ElementTraits;

template <class Value>
struct alignas(2 * sizeof(Value)) Two {
  Value x, y;
};

// For the types whose results have the accumulator's type.
template <class StoredType, class AccType, DataType Type>
struct WideTraits {
  static constexpr DataType kType = Type;
  using Stored = StoredType;
  using Acc = AccType;
  using Result = Acc;
  using Pair = Two<Acc>;

  static WARPGEMM_DEVICE Pair pack(Acc first, Acc second) { return {first, second}; }
  static WARPGEMM_DEVICE Pair unpack(Pair pair) { return pair; }
};

template <class Half, DataType Type>
struct HalfTraits {
  static constexpr DataType kType = Type;
  using Stored = Half;
  using Acc = float;
  using Result = Half;
  using Pair = std::uint32_t;
};

// clang-format off
template <> struct ElementTraits<float> : WideTraits<float, float, DataType::Float32> {};
template <> struct ElementTraits<TFloat32> : WideTraits<float, float, DataType::Float32> {};
template <> struct ElementTraits<double> : WideTraits<double, double, DataType::Float64> {};
template <> struct ElementTraits<std::int8_t> : WideTraits<std::int8_t, int, DataType::Int8> {};
template <> struct ElementTraits<Float8E4M3> : WideTraits<std::uint8_t, float, DataType::Float8E4M3> {};
template <> struct ElementTraits<Float8E5M2> : WideTraits<std::uint8_t, float, DataType::Float8E5M2> {};
template <> struct ElementTraits<int> : WideTraits<int, int, DataType::Int32> {};
// clang-format on

template <>
struct ElementTraits<Float16> : HalfTraits<Float16, DataType::Float16> {
  static WARPGEMM_DEVICE Pair pack(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const Pair&>(pair);
  }
  static WARPGEMM_DEVICE float2 unpack(Pair pair) { return __half22float2(reinterpret_cast<const __half2&>(pair)); }
};

template <>
struct ElementTraits<BFloat16> : HalfTraits<BFloat16, DataType::BFloat16> {
  static WARPGEMM_DEVICE Pair pack(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const Pair&>(pair);
  }
  static WARPGEMM_DEVICE float2 unpack(Pair pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
};

template <Packing How, class Half>
struct ElementTraits<Packed<How, Half>> : ElementTraits<Half> {};

template <class Narrow, class Half>
struct ElementTraits<Scaled<Narrow, Half>> : ElementTraits<Half> {
  static constexpr DataType kType = ElementTraits<Narrow>::kType;
  using Stored = typename ElementTraits<Narrow>::Stored;
};

template <class Half>
struct ElementTraits<BlockScaled<Half>> : ElementTraits<Scaled<Float8E4M3, Half>> {};

template <class Element>
using ResultOf = typename ElementTraits<Element>::Result;

template <class Element>
using AccOf = typename ElementTraits<Element>::Acc;

template <class Element>
inline constexpr int kBytesOf = sizeof(typename ElementTraits<Element>::Stored);

// Calls `use` with a value of the float type that `type` names.
auto with_float_type(DataType type, auto use) {
  switch (type) {
    case DataType::Float16: return use(Float16());
    case DataType::BFloat16: return use(BFloat16());
    case DataType::Float32: return use(float());
    default: return use(double());
  }
}

// The 16-bit types go through intrinsics, since PyTorch's build flags switch off their conversion operators.
WARPGEMM_HOST_DEVICE float widen(Float16 value) { return __half2float(value); }
WARPGEMM_HOST_DEVICE float widen(BFloat16 value) { return __bfloat162float(value); }
WARPGEMM_HOST_DEVICE void assign(Float16& to, float value) { to = __float2half_rn(value); }
WARPGEMM_HOST_DEVICE void assign(BFloat16& to, float value) { to = __float2bfloat16_rn(value); }

template <class Value>
  requires std::is_arithmetic_v<Value>
WARPGEMM_HOST_DEVICE Value widen(Value value) {
  return value;
}

template <class Value>
  requires std::is_arithmetic_v<Value>
WARPGEMM_HOST_DEVICE void assign(Value& to, std::type_identity_t<Value> value) {
  to = value;
}

}  // namespace warpgemm
