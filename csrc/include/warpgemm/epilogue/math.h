// The functions that activations are made of, in two precisions.
#pragma once

#include <cmath>
#include <type_traits>

#include "warpgemm/arch/math.h"
#include "warpgemm/core/macros.h"

namespace warpgemm::epilogue {

// For 16-bit operands: each is within 1e-6 of the exact value, in a few instructions.
struct FastMath {
  using Real = float;

  // Callers multiply an exponent by this, which they fold into their constants, so that `exp` is one instruction.
  static constexpr double kExponentScale = 1.4426950408889634;

  static WARPGEMM_HOST_DEVICE float exp(float scaled) { return arch::exp2(scaled); }
  static WARPGEMM_HOST_DEVICE float reciprocal(float x) { return arch::reciprocal(x); }

  // log2 of the normal tail is nearly a parabola, so a short polynomial and one exp2 give the tail, at a third of the
  // cost of erff. The coefficients minimise the largest error in the tail and in x times it. The polynomial only falls,
  // so large arguments need no clamp.
  static WARPGEMM_HOST_DEVICE float normal_cdf(float x) {
    const float a = fabsf(x);
    float exponent = -0.000502827228F;
    exponent = fmaf(exponent, a, 0.00730045093F);
    exponent = fmaf(exponent, a, -0.0523876734F);
    exponent = fmaf(exponent, a, -0.459368438F);
    exponent = fmaf(exponent, a, -1.15107012F);
    const float tail = exp(fmaf(exponent, a, -1));
    return x > 0 ? 1 - tail : tail;
  }

  // Near zero the subtraction cancels, but there a - a^3 / 3 <= tanh(a) <= a closes in on the value.
  static WARPGEMM_HOST_DEVICE float tanh(float x) {
    const float a = fabsf(x);
    const float estimate = fmaf(-2, reciprocal(1 + exp(static_cast<float>(2 * kExponentScale) * a)), 1);
    return copysignf(fminf(fmaxf(estimate, a * fmaf(a * a, -1.0F / 3, 1)), a), x);
  }
};

// For fp32 and fp64: the standard library's.
template <class RealType>
struct ExactMath {
  using Real = RealType;
  static constexpr double kExponentScale = 1;

  static WARPGEMM_HOST_DEVICE Real exp(Real scaled) { return std::exp(scaled); }
  static WARPGEMM_HOST_DEVICE Real reciprocal(Real x) { return 1 / x; }
  static WARPGEMM_HOST_DEVICE Real normal_cdf(Real x) { return (1 + std::erf(x * static_cast<Real>(M_SQRT1_2))) / 2; }
  static WARPGEMM_HOST_DEVICE Real tanh(Real x) { return std::tanh(x); }
};

// The precision that results of a type need.
template <class Result>
using MathFor = std::conditional_t<sizeof(Result) == 2, FastMath, ExactMath<Result>>;

}  // namespace warpgemm::epilogue
