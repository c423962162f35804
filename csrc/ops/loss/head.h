// A language model's output layer with a target for each token: the arguments that the loss's private ops share.
#pragma once

#include <cmath>

#include "ops/common/op.h"
#include "ops/common/reference.h"
#include "ops/linear/call.h"

namespace warpgemm::ops {

#define WARPGEMM_HEAD_ARGUMENTS                                                                           \
  "(Tensor x, Tensor weight, Tensor target, Tensor? bias, int ignore_index, float scale, float softcap, " \
  "int arch, bool batch_invariant"

inline constexpr std::int64_t kMiB = std::int64_t{1024} * 1024;

// The last dimension of a tensor of statistics, as in pass::Statistics. Those of an ignored token are zero.
enum Statistic : std::uint8_t { kTargetLogit, kLogSum, kEntropy, kSum, kStatistics };

// Which of the gradients of x, the weight and the bias an op returns. The others are empty.
struct Wanted {
  bool x = false, weight = false, bias = false;

  [[nodiscard]] bool any() const { return x || weight || bias; }
  [[nodiscard]] auto encode() const { return std::tuple(x, weight, bias); }
};

// Its logits are scale * (x @ weight.T + bias), which a positive softcap then takes to softcap * tanh(logits /
// softcap).
struct Head {
  Tensor x, weight;  // [..., K] and [V, K]
  Tensor target;     // [...], int64
  Tensor bias;       // [V], optional
  std::int64_t ignore_index = -100;
  double scale = 1, softcap = 0;
  plan::Request request;

  [[nodiscard]] at::ScalarType wide_dtype() const { return reference::accumulator_dtype(x.scalar_type()); }

  [[nodiscard]] c10::SymDimVector statistics_sizes() const {
    c10::SymDimVector sizes(target.sym_sizes());
    sizes.emplace_back(static_cast<int>(kStatistics));
    return sizes;
  }

  [[nodiscard]] TensorTriple empty_gradients(Wanted wanted) const {
    return {empty_result(x, x.sym_sizes(), x.scalar_type(), wanted.x),
            empty_result(x, weight.sym_sizes(), x.scalar_type(), wanted.weight),
            empty_result(x, {weight.sym_size(0)}, x.scalar_type(), wanted.bias)};
  }

  // The derivative of the cap, where it gave these logits.
  [[nodiscard]] Tensor times_slope(const Tensor& gradient, const Tensor& logits) const {
    return softcap > 0 ? gradient * (1 - (logits / softcap).square()) : gradient;
  }

  void check(std::string_view op) const {
    TORCH_CHECK_TYPE(is_dense(x) && is_dense(weight) && is_dense(target), "warpgemm.", op,
                     ": x, weight and target must be dense tensors");
    check_not_scalar(x, "x", op);
    checked_layer({.a = x, .b = weight, .bias = bias}, {.op = op, .a = "x", .b = "weight"});
    TORCH_CHECK_VALUE(weight.sym_size(0).sym_gt(0).expect_true(__FILE__, __LINE__), "warpgemm.", op,
                      ": weight has no rows, but a vocabulary needs a word");
    TORCH_CHECK_TYPE(target.scalar_type() == at::kLong, "warpgemm.", op, ": target is ",
                     dtype_name(target.scalar_type()), ", but must hold the indices of words, as integers");
    check_alike(target, "target", x.sym_sizes().slice(0, x.dim() - 1), at::kLong, x.device(), op);
    TORCH_CHECK_VALUE(std::isfinite(scale) && std::isfinite(softcap) && softcap >= 0, "warpgemm.", op,
                      ": the logits' scale and softcap must be finite, and softcap not negative");
  }

  static Head decode(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                     std::int64_t ignore_index, double scale, double softcap, std::int64_t arch, bool batch_invariant,
                     std::string_view op) {
    Head head{.x = x,
              .weight = weight,
              .target = target,
              .bias = bias.value_or(Tensor()),
              .ignore_index = ignore_index,
              .scale = scale,
              .softcap = softcap,
              .request = decode_request(-1, arch, batch_invariant)};
    head.check(op);
    return head;
  }

  // The schema's arguments: these, and then the op's own.
  [[nodiscard]] auto encode_with(const auto&... tuples) const {
    return std::tuple_cat(std::tuple(x, weight, target, if_defined(bias), ignore_index, scale, softcap,
                                     code_of(request.arch), request.batch_invariant),
                          tuples...);
  }
};

// The products of an op that makes the logits, and from them the gradients that are wanted.
inline constexpr std::array kLogitsAndGradients = {
    ProductArguments{.a = "x", .b = "weight", .bias = "bias"},
    ProductArguments{.a = "x", .b = "weight", .only_if = "wants_x"},
    ProductArguments{.a = "x", .b = "weight", .only_if = "wants_weight"}};

}  // namespace warpgemm::ops
