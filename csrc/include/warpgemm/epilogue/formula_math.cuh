// The steps that a user's formula is made of. warpgemm/_epilogue/program.py has the same list, with PyTorch's
// functions.
//
// Every value is fp32; a truth value is 0 or 1. The results will be rounded to 16 bits, so these use the
// special-function unit, with a short series wherever that would lose relative accuracy.
#pragma once

#include <cmath>

#include "warpgemm/arch/extrema.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/epilogue/activation.h"

namespace warpgemm::epilogue::formula {

inline constexpr float kLog2E = FastMath::kExponentScale, kSeriesBelow = 1.0F / 64;

WARPGEMM_DEVICE float add(float a, float b) { return a + b; }
WARPGEMM_DEVICE float sub(float a, float b) { return a - b; }
WARPGEMM_DEVICE float mul(float a, float b) { return a * b; }
WARPGEMM_DEVICE float div(float a, float b) { return a * arch::reciprocal(b); }
WARPGEMM_DEVICE float neg(float x) { return -x; }
WARPGEMM_DEVICE float abs(float x) { return fabsf(x); }
WARPGEMM_DEVICE float sign(float x) { return x > 0 ? 1.0F : (x < 0 ? -1.0F : 0.0F); }
WARPGEMM_DEVICE float floor(float x) { return floorf(x); }
WARPGEMM_DEVICE float round(float x) { return rintf(x); }
WARPGEMM_DEVICE float trunc(float x) { return truncf(x); }
WARPGEMM_DEVICE float detach(float x) { return x; }
WARPGEMM_DEVICE float to_fp16(float x) { return __half2float(__float2half_rn(x)); }
WARPGEMM_DEVICE float to_bf16(float x) { return __bfloat162float(__float2bfloat16_rn(x)); }

WARPGEMM_DEVICE float lt(float a, float b) { return a < b ? 1.0F : 0.0F; }
WARPGEMM_DEVICE float le(float a, float b) { return a <= b ? 1.0F : 0.0F; }
WARPGEMM_DEVICE float eq(float a, float b) { return a == b ? 1.0F : 0.0F; }
WARPGEMM_DEVICE float ne(float a, float b) { return a != b ? 1.0F : 0.0F; }
WARPGEMM_DEVICE float where(float condition, float a, float b) { return condition != 0 ? a : b; }

using arch::maximum, arch::minimum;

WARPGEMM_DEVICE float sqrt(float x) { return sqrtf(x); }
WARPGEMM_DEVICE float rsqrt(float x) { return rsqrtf(x); }
WARPGEMM_DEVICE float exp(float x) { return arch::exp2(x * kLog2E); }
WARPGEMM_DEVICE float log(float x) { return arch::log2(x) * (1 / kLog2E); }

WARPGEMM_DEVICE float expm1(float x) {
  return abs(x) < kSeriesBelow ? x * fmaf(x, fmaf(x, 1.0F / 6, 0.5F), 1) : exp(x) - 1;
}

WARPGEMM_DEVICE float log1p(float x) {
  return abs(x) < kSeriesBelow ? x * fmaf(x, fmaf(x, 1.0F / 3, -0.5F), 1) : log(1 + x);
}

WARPGEMM_DEVICE float pow(float base, float exponent) {
  const float size = exponent == 0 || abs(base) == 1 ? 1 : arch::exp2(exponent * arch::log2(abs(base)));
  const float of_negative = exponent != round(exponent) ? NAN : (exponent / 2 == round(exponent / 2) ? size : -size);
  return base < 0 ? of_negative : size;
}

// To within pi of zero. The library's own reduction is exact for any angle, but too long to unroll over a tile.
WARPGEMM_DEVICE float reduced_angle(float x) {
  const float turns = round(x * 0.159154943F);
  return fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, x));  // 2 pi, in two parts
}

WARPGEMM_DEVICE float cos(float x) { return __cosf(reduced_angle(x)); }
WARPGEMM_DEVICE float sin(float x) {
  return abs(x) < kSeriesBelow ? x * fmaf(x * x, -1.0F / 6, 1) : __sinf(reduced_angle(x));
}
WARPGEMM_DEVICE float atan(float x) { return atanf(x); }
WARPGEMM_DEVICE float tanh(float x) { return FastMath::tanh(x); }

WARPGEMM_DEVICE float erf(float x) {
  const float of_tail = copysignf(fmaf(-2, FastMath::normal_cdf(-1.41421356F * abs(x)), 1), x);
  return abs(x) < kSeriesBelow ? 1.12837917F * x : of_tail;
}

// The built-in activations. Each derivative takes the incoming gradient first, as ATen's do.
WARPGEMM_DEVICE float sigmoid(float x) { return Sigmoid<FastMath>::forward(x); }
WARPGEMM_DEVICE float silu(float x) { return Swish<FastMath>{-kLog2E}.forward(x); }
WARPGEMM_DEVICE float gelu(float x) { return Gelu<FastMath>::forward(x); }
WARPGEMM_DEVICE float gelu_tanh(float x) { return GeluTanh<FastMath>::forward(x); }
WARPGEMM_DEVICE float silu_backward(float gradient, float x) { return Swish<FastMath>{-kLog2E}.backward(x, gradient); }
WARPGEMM_DEVICE float gelu_backward(float gradient, float x) { return Gelu<FastMath>::backward(x, gradient); }
WARPGEMM_DEVICE float gelu_tanh_backward(float gradient, float x) { return GeluTanh<FastMath>::backward(x, gradient); }

}  // namespace warpgemm::epilogue::formula
