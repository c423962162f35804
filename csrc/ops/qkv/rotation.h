// What follows the queries' and keys' products: a norm for each head, and the rotary embedding. Here it is in ATen.
#pragma once

#include <ATen/ops/stack.h>

#include "ops/linear/call.h"
#include "ops/norm/formula.h"

namespace warpgemm::ops {

#define WARPGEMM_ROTATION_ARGUMENTS                                                                               \
  "Tensor? q_norm_weight, Tensor? k_norm_weight, Tensor? cos, Tensor? sin, float eps, float weight_offset, bool " \
  "interleaved"

struct Rotation {
  std::array<Tensor, 2> norm_weights;  // [head_dim], of the queries and the keys: both, or neither
  Tensor cos, sin;                     // optional: [..., rotated columns], broadcast over the tokens
  double eps = 0, weight_offset = 0;
  bool is_interleaved = false;

  static Rotation decode(const OptionalTensor& q_norm_weight, const OptionalTensor& k_norm_weight,
                         const OptionalTensor& cos, const OptionalTensor& sin, double eps, double weight_offset,
                         bool is_interleaved) {
    return {.norm_weights = {q_norm_weight.value_or(Tensor()), k_norm_weight.value_or(Tensor())},
            .cos = cos.value_or(Tensor()),
            .sin = sin.value_or(Tensor()),
            .eps = eps,
            .weight_offset = weight_offset,
            .is_interleaved = is_interleaved};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(if_defined(norm_weights[0]), if_defined(norm_weights[1]), if_defined(cos), if_defined(sin), eps,
                      weight_offset, is_interleaved);
  }

  [[nodiscard]] bool has_norms() const { return norm_weights[0].defined(); }
  [[nodiscard]] bool is_identity() const { return !has_norms() && !cos.defined(); }

  // `x` is on the right device. `tokens` are the dimensions before the heads'.
  void check(const Tensor& x, c10::SymIntArrayRef tokens, const c10::SymInt& head_dim, std::string_view op) const {
    TORCH_CHECK_VALUE(has_norms() == norm_weights[1].defined(), "warpgemm.", op,
                      ": q_norm_weight and k_norm_weight must be given together");
    TORCH_CHECK_VALUE(cos.defined() == sin.defined(), "warpgemm.", op, ": cos and sin must be given together");
    check_norm_parameter(norm_weights[0], "q_norm_weight", head_dim, x, op);
    check_norm_parameter(norm_weights[1], "k_norm_weight", head_dim, x, op);
    check_eps(eps, op);
    if (!cos.defined()) return;
    check_is_real_float(cos, "cos", op);
    check_not_scalar(cos, "cos", op);
    check_device(cos, "cos", x, "x", op);
    check_alike(sin, "sin", cos, op);
    const c10::SymInt columns = cos.sym_size(-1);
    TORCH_CHECK_VALUE(columns > 0 && columns % 2 == 0 && columns <= head_dim, "warpgemm.", op, ": cos has ", columns,
                      " columns, but must have an even number from 2 to head_dim, which is ", head_dim);
    c10::SymDimVector sizes(tokens);
    sizes.push_back(columns);
    check_broadcasts(cos, "cos", sizes, op);
  }

  // Of the queries, which are part 0, or the keys. These take and give [..., heads, head_dim] in the accumulator's
  // dtype.
  [[nodiscard]] Tensor forward(const Tensor& heads, std::size_t part) const {
    return rotate(has_norms() ? norm(part).forward(heads) : heads, /*transposes=*/false);
  }

  // The gradients of the heads and, if there is one, of the norm's weight.
  [[nodiscard]] TensorPair backward(const Tensor& heads, const Tensor& gradient, std::size_t part) const {
    const Tensor rotated = rotate(gradient, /*transposes=*/true);
    return has_norms() ? norm(part).backward(heads, rotated) : TensorPair(rotated, Tensor());
  }

 private:
  [[nodiscard]] NormFormula norm(std::size_t part) const {
    return {.weight = norm_weights.at(part), .eps = eps, .weight_offset = weight_offset};
  }

  // Each pair (a, b) becomes (-b, a).
  [[nodiscard]] Tensor quarter_turn(const Tensor& values) const {
    const std::int64_t member = is_interleaved ? -1 : -2;
    const Tensor pairs = is_interleaved ? values.unflatten(-1, {-1, 2}) : values.unflatten(-1, {2, -1});
    return at::stack({-pairs.select(member, 1), pairs.select(member, 0)}, member).flatten(-2);
  }

  [[nodiscard]] Tensor rotate(const Tensor& heads, bool transposes) const {
    if (!cos.defined()) return heads;
    const c10::SymInt columns = cos.sym_size(-1);
    const Tensor first = heads.narrow_symint(-1, 0, columns);
    const Tensor sines = sin.unsqueeze(-2).to(heads.scalar_type());
    const Tensor turned = transposes ? -quarter_turn(first * sines) : quarter_turn(first) * sines;
    const Tensor rest = heads.narrow_symint(-1, columns, heads.sym_size(-1) - columns);
    return at::cat({first * cos.unsqueeze(-2).to(heads.scalar_type()) + turned, rest}, -1);
  }
};

}  // namespace warpgemm::ops
