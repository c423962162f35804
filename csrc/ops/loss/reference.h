// The statistics and their backward pass from whole rows of logits, a chunk of tokens at a time. The products in them
// go to our own ops.
#pragma once

#include <ATen/ops/arange.h>

#include <algorithm>
#include <limits>

#include "ops/linear/gemm.h"
#include "ops/loss/formulas.h"
#include "warpgemm/epilogue/softmax.h"

namespace warpgemm::ops::reference {

struct Chunk {
  c10::SymInt first, count;
  Tensor x;  // with zeros for the ignored tokens
  Tensor is_ignored, is_target, logits;

  [[nodiscard]] Tensor own(const Tensor& of_all) const { return as_rows(of_all).narrow_symint(0, first, count); }

  // Results that were kept apart until the end would pin the freed logits in the CPU's heap.
  void store(const Tensor& rows, Tensor& of_all, const c10::SymInt& tokens) const {
    if (!of_all.defined()) of_all = rows.new_empty_symint({tokens, rows.sym_size(1)});
    of_all.narrow_symint(0, first, count).copy_(rows);
  }

  // The logits, without the target's.
  [[nodiscard]] Tensor others() const {
    return logits.clamp_min(epilogue::kMaskedLogit).masked_fill(is_target, epilogue::kMaskedLogit);
  }
};

// About seven tensors of a chunk's logits exist at once, but each chunk also adds to the weight's whole gradient.
inline std::int64_t tokens_a_chunk(std::int64_t words) {
  constexpr std::int64_t kUsualTokens = 256, kFewestLogits = 4 * kMiB, kMostLogits = 32 * kMiB;
  return std::clamp(kUsualTokens, ceil_div(kFewestLogits, words), ceil_div(kMostLogits, words));
}

// ATen's sums depend on the number of rows, so for batch invariance a chunk is one token.
inline void each_chunk(const Head& head, auto use) {
  const c10::SymInt tokens = head.target.sym_numel();
  const c10::SymInt words = head.weight.sym_size(0);
  const Tensor each_word = at::arange(words, head.target.options());
  const auto use_chunk = [&](const c10::SymInt& first, const c10::SymInt& count) {
    Chunk chunk{.first = first, .count = count};
    const Tensor target = chunk.own(head.target.unsqueeze(-1));
    chunk.is_ignored = target == head.ignore_index;
    chunk.is_target = target == each_word;
    chunk.x = chunk.own(head.x).masked_fill(chunk.is_ignored, 0);
    chunk.logits = dispatch<Gemm>(Call{
        .a = chunk.x, .b = head.weight, .bias = head.bias, .out_dtype = head.wide_dtype(), .request = head.request});
    if (head.scale != 1) chunk.logits = chunk.logits * head.scale;
    if (head.softcap > 0) chunk.logits = (chunk.logits / head.softcap).tanh() * head.softcap;
    use(chunk);
  };
  if (tokens.is_symbolic() || words.is_symbolic() || tokens == 0) return use_chunk(0, tokens);
  const std::int64_t step = head.request.batch_invariant ? 1 : tokens_a_chunk(words.expect_int());
  for (std::int64_t first = 0; first < tokens; first += step)
    use_chunk(first, std::min(step, tokens.expect_int() - first));
}

inline Tensor statistics(const Head& head, bool wants_sum) {
  const NoAutocast no_autocast;
  Tensor of_all;
  each_chunk(head, [&](const Chunk& chunk) {
    const Tensor out_of_range = chunk.is_target.any(1).logical_not();
    const Tensor target_logit = chunk.logits.where(chunk.is_target, 0).sum(1);
    const Tensor others = chunk.others();
    const Tensor log_sum = others.logsumexp(1);
    const Tensor logs = others - log_sum.unsqueeze(1);
    const Tensor all = at::stack({target_logit.masked_fill(out_of_range, std::numeric_limits<double>::quiet_NaN()),
                                  log_sum, -(logs.exp() * logs).sum(1), wants_sum ? chunk.logits.sum(1) : log_sum * 0},
                                 1);
    chunk.store(all.masked_fill(chunk.is_ignored, 0), of_all, head.target.sym_numel());
  });
  return at::_unsafe_view_symint(of_all, head.statistics_sizes());
}

// From the gradient of the statistics: see epilogue::LogitGradient.
struct LogitCoefficients {
  Tensor of_target, of_others, of_logs, of_all;

  LogitCoefficients(const Tensor& statistics, const Tensor& gradient)
      : of_target(statistic(gradient, kTargetLogit)),
        of_others(statistic(gradient, kLogSum) - statistic(gradient, kEntropy) * statistic(statistics, kEntropy)),
        of_logs(-statistic(gradient, kEntropy)),
        of_all(statistic(gradient, kSum)) {}
};

inline TensorTriple head_gradients(const Head& head, const Tensor& statistics, const Tensor& gradient, Wanted wanted) {
  const NoAutocast no_autocast;
  const at::ScalarType dtype = head.x.scalar_type();
  Tensor of_x;
  Tensor of_weight;
  Tensor of_bias;
  const auto accumulate = [](Tensor& total, const Tensor& part) { total = total.defined() ? total + part : part; };
  each_chunk(head, [&](const Chunk& chunk) {
    const Tensor own_statistics = chunk.own(statistics).unsqueeze(1);
    const LogitCoefficients own(own_statistics, chunk.own(gradient).unsqueeze(1) * head.scale);
    const Tensor logs = chunk.others() - statistic(own_statistics, kLogSum);
    const Tensor of_logits = own.of_target.where(chunk.is_target, logs.exp() * (own.of_others + own.of_logs * logs));
    const Tensor of_layer = head.times_slope(of_logits + own.of_all, chunk.logits).masked_fill(chunk.is_ignored, 0);
    const Tensor rounded = of_layer.to(dtype);
    if (wanted.x) {
      const Call product{.a = rounded, .b = head.weight.t(), .out_dtype = dtype, .request = head.request};
      chunk.store(dispatch<Gemm>(product), of_x, head.target.sym_numel());
    }
    if (wanted.weight) {
      accumulate(of_weight, dispatch<Gemm>(Call{.a = rounded.t(),
                                                .b = chunk.x.t(),
                                                .out_dtype = head.wide_dtype(),
                                                .request = {.arch = head.request.arch}}));
    }
    if (wanted.bias) accumulate(of_bias, of_layer.sum(0));
  });
  const auto unwanted = [&] { return head.x.new_empty({0}); };
  return {wanted.x ? at::_unsafe_view_symint(of_x, head.x.sym_sizes()) : unwanted(),
          wanted.weight ? of_weight.to(dtype).contiguous() : unwanted(), wanted.bias ? of_bias.to(dtype) : unwanted()};
}

}  // namespace warpgemm::ops::reference
