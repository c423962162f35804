// Each activation and its derivative, written once for every kernel, every precision and the host.
//
// `forward(x)` is the value, and `backward(x, gradient)` the gradient with respect to x. NaN and the infinities give
// what PyTorch's CUDA kernels give.
//
// A Hopper kernel unrolls each functor over its whole accumulator, which is most of its code and of its compile time.
// So activations that differ only in a constant share a functor.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/scalar.h"
#include "warpgemm/epilogue/math.h"

namespace warpgemm::epilogue {

template <class Math, class Real = typename Math::Real>
struct Identity {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x; }
  static WARPGEMM_HOST_DEVICE Real backward(Real /*x*/, Real gradient) { return gradient; }
};

// With a threshold of NaN, it is the identity. It compares, since fmax would swallow a NaN.
template <class Math, class Real = typename Math::Real>
struct Relu {
  Real threshold;

  WARPGEMM_HOST_DEVICE Real forward(Real x) const { return x <= threshold ? 0 : x; }
  WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) const { return x <= threshold ? 0 : gradient; }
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

// 1 / (1 + exp(-u)), for an `exponent` that is -u times Math::kExponentScale.
template <class Math, class Real>
WARPGEMM_HOST_DEVICE Real logistic(Real exponent) {
  return Math::reciprocal(1 + Math::exp(exponent));
}

// GELU's tanh form. (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy in the negative tail.
template <class Math, class Real = typename Math::Real>
struct GeluTanh {
  static constexpr double kLinear = 2 * 0.7978845608028654, kCubic = kLinear * 0.044715;

  static WARPGEMM_HOST_DEVICE Real weight(Real x) {
    return logistic<Math>(x * (x * x * Real(-Math::kExponentScale * kCubic) + Real(-Math::kExponentScale * kLinear)));
  }
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return x * weight(x); }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    // y + x * y * (1 - y) * (3 * kCubic * x * x + kLinear). One constant in each instruction saves a register.
    const Real y = weight(x), slope = x * multiply_add(-y, y, y) * multiply_add(x, x, Real(kLinear / (3 * kCubic)));
    return gradient * multiply_add(slope, Real(3 * kCubic), y);
  }
};

// x * sigmoid(beta * x): SiLU for a beta of 1, and quick GELU for 1.702.
template <class Math, class Real = typename Math::Real>
struct Swish {
  Real scale;  // -beta * Math::kExponentScale

  WARPGEMM_HOST_DEVICE Real forward(Real x) const { return x * logistic<Math>(x * scale); }

  // y + beta * x * y * (1 - y), written so that it reuses the exponent.
  WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) const {
    constexpr Real kUnscale = 1 / Math::kExponentScale;
    const Real exponent = x * scale, y = logistic<Math>(exponent);
    return gradient * multiply_add(exponent * y, multiply_add(y, kUnscale, -kUnscale), y);
  }
};

template <class Math, class Real = typename Math::Real>
struct Sigmoid {
  static WARPGEMM_HOST_DEVICE Real forward(Real x) { return logistic<Math>(x * Real(-Math::kExponentScale)); }
  static WARPGEMM_HOST_DEVICE Real backward(Real x, Real gradient) {
    const Real y = forward(x);
    return gradient * y * (1 - y);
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

// The activations that a piece of code is compiled for. The common ones are ReLU, SiLU and the GELUs.
enum class ActivationSet : std::uint8_t { None, Common, All };

constexpr bool contains(ActivationSet set, Activation activation) {
  if (set == ActivationSet::None) return activation == Activation::None;
  return set == ActivationSet::All ||
         (activation != Activation::Relu2 && activation != Activation::Sigmoid && activation != Activation::Tanh);
}

// An epilogue's member `activation`, or None if it has no such member.
constexpr Activation activation_of(const auto& epilogue) {
  if constexpr (requires { Activation{epilogue.activation}; }) return epilogue.activation;
  return Activation::None;
}

// Calls `use` with the functor of an activation of `Set`. The element loop goes inside `use`, so that a kernel branches
// once for many elements, and uniformly. Integer accumulators have no activation.
template <class Math, ActivationSet Set = ActivationSet::All, class Use>
WARPGEMM_HOST_DEVICE void with_activation(Activation activation, Use&& use) {
  using Real = typename Math::Real;
  if constexpr (std::is_integral_v<Real> || Set == ActivationSet::None) {
    use(Identity<Math>{});
  } else {
    constexpr Real kSilu = -Math::kExponentScale, kQuickGelu = -1.702 * Math::kExponentScale;
    switch (activation) {
      case Activation::None:
      case Activation::Relu: return use(Relu<Math>{activation == Activation::None ? Real(NAN) : 0});
      case Activation::Gelu: return use(Gelu<Math>{});
      case Activation::GeluTanh: return use(GeluTanh<Math>{});
      case Activation::QuickGelu:
      case Activation::Silu: return use(Swish<Math>{activation == Activation::Silu ? kSilu : kQuickGelu});
      default:
        if constexpr (Set == ActivationSet::All) {
          if (activation == Activation::Relu2) return use(Relu2<Math>{});
          activation == Activation::Tanh ? use(Tanh<Math>{}) : use(Sigmoid<Math>{});
        }
    }
  }
}

}  // namespace warpgemm::epilogue
