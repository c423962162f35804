// Each activation and its derivative, written once for every kernel, every precision and the host.
//
// `forward(x)` is the value, and `backward(x, gradient)` the gradient with respect to x. NaN and the infinities give
// what PyTorch's CUDA kernels give.
#pragma once

#include <type_traits>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"
#include "warpgemm/epilogue/math.h"

namespace warpgemm::epilogue {

// The grade that results of a type deserve.
template <class Result>
using MathFor = std::conditional_t<sizeof(Result) == 2, FastMath, ExactMath<Result>>;

template <class Math, class Real = typename Math::Real>
struct Identity {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x; }
  static WARPGEMM_HOST_DEVICE Real backward(Real /*x*/, Real gradient) { return gradient; }
};

// Comparisons, not fmax, which would swallow a NaN.
template <class Math, class Real = typename Math::Real>
struct Relu {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x <= 0 ? 0 : x; }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) { return x <= 0 ? 0 : gradient; }
};

template <class Math, class Real = typename Math::Real>
struct Relu2 {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x <= 0 ? 0 : x * x; }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) { return x <= 0 ? 0 : 2 * x * gradient; }
};

// x times the normal distribution function: PyTorch's default, the erf form.
template <class Math, class Real = typename Math::Real>
struct Gelu {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x * Math::normal_cdf(x); }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    const Real density = Real(0.3989422804014327) * Math::exp(Real(-0.5 * Math::kExponentScale) * x * x);
    return gradient * (x * density + Math::normal_cdf(x));
  }
};

// The argument of a sigmoid: kLinear * x + kCubic * x^3.
struct PlainCurve {
  static constexpr double kLinear = 1, kCubic = 0;
};

struct QuickGeluCurve {
  static constexpr double kLinear = 1.702, kCubic = 0;
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy in the negative tail.
struct GeluTanhCurve {
  static constexpr double kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;
};

template <class Math, class Curve = PlainCurve, class Real = typename Math::Real>
struct Sigmoid {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) {
    constexpr Real kLinear = -Math::kExponentScale * Curve::kLinear, kCubic = -Math::kExponentScale * Curve::kCubic;
    return Math::reciprocal(1 + Math::exp(x * (kCubic == 0 ? kLinear : x * x * kCubic + kLinear)));
  }

  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    constexpr Real kLinear = Curve::kLinear, kCubic = Curve::kCubic;
    const Real y = forward(x);
    return gradient * y * (1 - y) * (kCubic == 0 ? kLinear : 3 * kCubic * x * x + kLinear);
  }
};

// x * sigmoid(curve(x)): SiLU, and the two approximations of GELU.
template <class Math, class Curve, class Real = typename Math::Real>
struct SigmoidWeighted {
  using Weight = Sigmoid<Math, Curve>;

  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x * Weight::forward(x); }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    return gradient * (Weight::forward(x) + Weight::backward(x, x));
  }
};

template <class Math, class Real = typename Math::Real>
struct Tanh {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return Math::tanh(x); }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    const Real y = forward(x);
    return gradient * (1 - y * y);
  }
};

// The way back through a hidden value, activation(gate) * up, which is recomputed on the way. Without a gate, up is 1.
template <class Real>
struct HiddenGradient {
  Real of_gate, of_up, hidden;
};

template <class Functor, class Real>
WARPGEMM_HOST_DEVICE HiddenGradient<Real> differentiate(Functor functor, Real incoming, Real gate, Real up) {
  const Real activated = functor.forward(gate);
  return {.of_gate = functor.backward(gate, incoming * up), .of_up = incoming * activated, .hidden = activated * up};
}

// Calls `use` with the activation's functor. The element loop goes inside `use`, so that a kernel branches once for
// many elements, and uniformly. Integer sums have no activation.
template <class Math, class Use>
WARPGEMM_HOST_DEVICE void with_activation(Activation activation, Use&& use) {
  if constexpr (std::is_integral_v<typename Math::Real>) {
    use(Identity<Math>{});
  } else {
    switch (activation) {
      case Activation::None: return use(Identity<Math>{});
      case Activation::Relu: return use(Relu<Math>{});
      case Activation::Relu2: return use(Relu2<Math>{});
      case Activation::Gelu: return use(Gelu<Math>{});
      case Activation::GeluTanh: return use(SigmoidWeighted<Math, GeluTanhCurve>{});
      case Activation::QuickGelu: return use(SigmoidWeighted<Math, QuickGeluCurve>{});
      case Activation::Silu: return use(SigmoidWeighted<Math, PlainCurve>{});
      case Activation::Sigmoid: return use(Sigmoid<Math>{});
      case Activation::Tanh: return use(Tanh<Math>{});
    }
  }
}

}  // namespace warpgemm::epilogue
