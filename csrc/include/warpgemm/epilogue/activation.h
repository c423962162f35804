// Each activation and its derivative, written once for every kernel and for the host.
//
// `forward(x)` is the value, and `backward(x, gradient)` the gradient with respect to x. NaN and the infinities give
// what PyTorch's CUDA kernels give.
#pragma once

#include <cmath>

#include "warpgemm/arch/math.h"
#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"

namespace warpgemm::epilogue {

inline constexpr float kLog2E = 1.44269504F;

// 1 / (1 + 2^exponent): the logistic function of -exponent / log2(e). Callers fold that factor into their constants.
WARPGEMM_HOST_DEVICE float logistic(float exponent) { return arch::reciprocal(1 + arch::exp2(exponent)); }

struct Identity {
  static WARPGEMM_HOST_DEVICE float forward(float x) { return x; }
  static WARPGEMM_HOST_DEVICE float backward(float /*x*/, float gradient) { return gradient; }
};

// Comparisons, not fmaxf, which would swallow a NaN.
struct Relu {
  static WARPGEMM_HOST_DEVICE float forward(float x) { return x <= 0 ? 0 : x; }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) { return x <= 0 ? 0 : gradient; }
};

struct Relu2 {
  static WARPGEMM_HOST_DEVICE float forward(float x) { return x <= 0 ? 0 : x * x; }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) { return x <= 0 ? 0 : 2 * x * gradient; }
};

// x times the normal distribution function: PyTorch's default, the erf form.
struct Gelu {
  // log2 of the normal tail is nearly a parabola, so a short polynomial and one exp2 give the tail, at a third of the
  // cost of erff. The coefficients minimise the largest error in the tail and in x times it; both stay under 1e-6.
  // The polynomial only falls, so large arguments need no clamp.
  static WARPGEMM_HOST_DEVICE float normal_cdf(float x) {
    const float a = fabsf(x);
    float exponent = -0.000502827228F;
    exponent = fmaf(exponent, a, 0.00730045093F);
    exponent = fmaf(exponent, a, -0.0523876734F);
    exponent = fmaf(exponent, a, -0.459368438F);
    exponent = fmaf(exponent, a, -1.15107012F);
    const float tail = arch::exp2(fmaf(exponent, a, -1));
    return x > 0 ? 1 - tail : tail;
  }

  static WARPGEMM_HOST_DEVICE float forward(float x) { return x * normal_cdf(x); }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) {
    const float density = 0.398942280F * arch::exp2(-0.5F * kLog2E * x * x);
    return gradient * fmaf(x, density, normal_cdf(x));
  }
};

// x * sigmoid(Curve::kLinear * x + Curve::kCubic * x^3): the form of three activations.
template <class Curve>
struct SigmoidWeighted {
  static WARPGEMM_HOST_DEVICE float weight(float x) {
    if constexpr (Curve::kCubic == 0) return logistic(x * (-kLog2E * Curve::kLinear));
    return logistic(x * fmaf(x * x, -kLog2E * Curve::kCubic, -kLog2E * Curve::kLinear));
  }

  static WARPGEMM_HOST_DEVICE float forward(float x) { return x * weight(x); }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) {
    const float sigmoid = weight(x);
    const float slope = Curve::kCubic == 0 ? Curve::kLinear : fmaf(3 * Curve::kCubic * x, x, Curve::kLinear);
    return gradient * fmaf(x * sigmoid * (1 - sigmoid), slope, sigmoid);
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy in the negative tail.
struct GeluTanh : SigmoidWeighted<GeluTanh> {
  static constexpr float kLinear = 2 * 0.797884561F, kCubic = kLinear * 0.044715F;
};

struct QuickGelu : SigmoidWeighted<QuickGelu> {
  static constexpr float kLinear = 1.702F, kCubic = 0;
};

struct Silu : SigmoidWeighted<Silu> {
  static constexpr float kLinear = 1, kCubic = 0;
};

struct Sigmoid {
  static WARPGEMM_HOST_DEVICE float forward(float x) { return logistic(-kLog2E * x); }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) {
    const float y = forward(x);
    return gradient * y * (1 - y);
  }
};

struct Tanh {
  // Near zero the subtraction cancels, but there a - a^3 / 3 <= tanh(a) <= a closes in on the value.
  static WARPGEMM_HOST_DEVICE float forward(float x) {
    const float a = fabsf(x);
    const float estimate = fmaf(-2, logistic(2 * kLog2E * a), 1);
    return copysignf(fminf(fmaxf(estimate, a * fmaf(a * a, -1.0F / 3, 1)), a), x);
  }
  static WARPGEMM_HOST_DEVICE float backward(float x, float gradient) {
    const float y = forward(x);
    return gradient * fmaf(-y, y, 1);
  }
};

// Calls `use` with the activation's functor. The element loop goes inside `use`, so that a kernel branches once for
// many elements, and uniformly.
template <class Use>
WARPGEMM_HOST_DEVICE void with_activation(Activation activation, Use&& use) {
  switch (activation) {
    case Activation::None: return use(Identity{});
    case Activation::Relu: return use(Relu{});
    case Activation::Relu2: return use(Relu2{});
    case Activation::Gelu: return use(Gelu{});
    case Activation::GeluTanh: return use(GeluTanh{});
    case Activation::QuickGelu: return use(QuickGelu{});
    case Activation::Silu: return use(Silu{});
    case Activation::Sigmoid: return use(Sigmoid{});
    case Activation::Tanh: return use(Tanh{});
  }
}

}  // namespace warpgemm::epilogue
