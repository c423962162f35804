// What the norms' forward and backward ops share: the formula's constants, its checks, and its parts in ATen.
#pragma once

#include "ops/common/op.h"
#include "ops/common/reference.h"

namespace warpgemm::ops {

// Optional: a vector of real floats beside `x`.
inline void check_norm_parameter(const Tensor& parameter, std::string_view name, const c10::SymInt& size,
                                 const Tensor& x, std::string_view op) {
  if (!parameter.defined()) return;
  check_is_real_float(parameter, name, op);
  check_alike(parameter, name, {size}, parameter.scalar_type(), x.device(), op);
}

inline void check_eps(double eps, std::string_view op) {
  TORCH_CHECK_VALUE(eps >= 0, "warpgemm.", op, ": eps is ", eps, ", but must be zero or more");
}

// n * (weight_offset + weight), where n is each row less its mean if `is_centered`, over its root mean square.
struct NormFormula {
  Tensor weight;  // optional
  double eps = 0, weight_offset = 0;
  bool is_centered = false;

  [[nodiscard]] Tensor centered(const Tensor& x) const { return is_centered ? x - x.mean(-1, true) : x; }
  [[nodiscard]] Tensor scale_of(const Tensor& centered) const {
    return (centered.square().mean(-1, true) + eps).rsqrt();
  }

  [[nodiscard]] Tensor weighted(const Tensor& values) const {
    if (!weight.defined()) return values;
    const Tensor factors = weight.to(values.scalar_type());
    return values * (weight_offset == 0 ? factors : factors + weight_offset);
  }

  // These two take and give tensors of the accumulator's dtype.
  [[nodiscard]] Tensor forward(const Tensor& x) const {
    const Tensor rows = centered(x);
    return weighted(rows * scale_of(rows));
  }

  // The gradients of x and of the weight.
  [[nodiscard]] TensorPair backward(const Tensor& x, const Tensor& grad_y) const {
    const Tensor rows = centered(x);
    const Tensor scale = scale_of(rows);
    const Tensor n = rows * scale;
    const Tensor g = weighted(grad_y);
    return {(centered(g) - n * (g * n).mean(-1, true)) * scale, sum_of_rows(grad_y * n)};
  }

  static Tensor sum_of_rows(const Tensor& values) { return as_rows(values).sum(0); }
};

inline Tensor widened(const Tensor& tensor) { return tensor.to(reference::accumulator_dtype(tensor.scalar_type())); }

}  // namespace warpgemm::ops
