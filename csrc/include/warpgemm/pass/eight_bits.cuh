// The arithmetic of quantizing to 8 bits, which several passes share so that they give the same bits.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>
#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// The adjacent lanes that hold the vectors of one block of columns.
inline constexpr int kBlockLanes = packed::kScaledBlock / kVectorElements;

// Magnitudes are compared by their bits, in which NaN is the largest. So it reaches the scale.
template <class Element>
WARPGEMM_DEVICE unsigned largest_magnitude(const Vector<Element>& values) {
  unsigned largest = 0;
#pragma unroll
  for (const Element& value : values.elements) largest = max(largest, __float_as_uint(widen(value)) & 0x7fffffff);
  return largest;
}

// Gives each of `lanes` adjacent lanes their largest. The whole warp must call it.
WARPGEMM_DEVICE unsigned largest_over_lanes(unsigned value, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// Quantizes the values that share a scale.
class Quantizer {
 public:
  WARPGEMM_DEVICE Quantizer(const EightBits& to, unsigned largest) : to_(to) {
    const float exact = __uint_as_float(largest) / largest_value(to.values.type);
    scale_ = exact < FLT_MIN ? FLT_MIN : exact;
    reciprocal_ = 1 / scale_;
  }

  // The thread that has the first of those values also stores the scale.
  template <class Element>
  WARPGEMM_DEVICE void store(const Vector<Element>& values, Position at, int columns) const {
    if (to_.in_blocks ? at.column % packed::kScaledBlock == 0 : at.column == 0)
      *to_.scales.at<float>({0, at.row, at.column / packed::kScaledBlock}) = scale_;
    float scaled[kVectorElements];
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) scaled[i] = quotient(widen(values.elements[i]));
    rounded(scaled).store(to_.values, at, columns);
  }

 private:
  // A division's own steps, with one reciprocal for all, and without the branch for results near fp32's limits.
  WARPGEMM_DEVICE float quotient(float value) const {
    const float estimate = value * reciprocal_;
    return copysignf(fmaf(fmaf(-estimate, scale_, value), reciprocal_, estimate), value);
  }

  WARPGEMM_DEVICE Vector<std::int8_t> rounded(const float (&values)[kVectorElements]) const {
    Vector<std::int8_t> bytes;
    const auto to_float8 = [&](__nv_fp8_interpretation_t format) {
#pragma unroll
      for (int i = 0; i < kVectorElements; i += 2) {
        const auto pair = __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, format);
        bytes.elements[i] = static_cast<std::int8_t>(pair);
        bytes.elements[i + 1] = static_cast<std::int8_t>(pair >> 8);
      }
    };
    if (to_.values.type == DataType::Int8) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) bytes.elements[i] = static_cast<std::int8_t>(__float2int_rn(values[i]));
    } else {
      to_.values.type == DataType::Float8E4M3 ? to_float8(__NV_E4M3) : to_float8(__NV_E5M2);
    }
    return bytes;
  }

  const EightBits& to_;
  float scale_, reciprocal_;
};

}  // namespace warpgemm::pass
