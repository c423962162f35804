// Each loss as a function of a token's statistics, in differentiable ATen calls.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "ops/loss/head.h"

namespace warpgemm::ops {

inline Tensor statistic(const Tensor& statistics, Statistic which) { return statistics.select(-1, which); }

// The logarithm of how many times more probable the other words are than the target.
inline Tensor log_odds_against(const Tensor& statistics) {
  return statistic(statistics, kLogSum) - statistic(statistics, kTargetLogit);
}

// log(1 + exp(x)). `softplus` would return x itself from 20 on, which fp64 notices.
inline Tensor log_one_plus_exp(const Tensor& x) { return x.logaddexp(x.new_zeros({})); }

inline Tensor log_sum_of_all(const Tensor& statistics) {
  return statistic(statistics, kLogSum).logaddexp(statistic(statistics, kTargetLogit));
}

inline Tensor negative_log_probability(const Tensor& statistics) {
  return log_one_plus_exp(log_odds_against(statistics));
}

// That of the choice between the target and the rest, plus that among the rest.
inline Tensor entropy_of(const Tensor& statistics) {
  const Tensor log_odds = log_odds_against(statistics);
  return (-log_odds).sigmoid() * log_one_plus_exp(log_odds) +
         log_odds.sigmoid() * (log_one_plus_exp(-log_odds) + statistic(statistics, kEntropy));
}

// (1 - label_smoothing) * -log p(target) + label_smoothing * mean(-log p) + z_loss * log_sum_of_all^2
struct CrossEntropyFormula {
  double label_smoothing = 0, z_loss = 0;

  void check(std::string_view op) const {
    TORCH_CHECK_VALUE(label_smoothing >= 0 && label_smoothing <= 1, "warpgemm.", op,
                      ": label_smoothing must be from 0 to 1, not ", label_smoothing);
    TORCH_CHECK_VALUE(z_loss >= 0 && std::isfinite(z_loss), "warpgemm.", op,
                      ": z_loss must be finite and not negative, not ", z_loss);
  }

  [[nodiscard]] Tensor losses(const Tensor& statistics, const c10::SymInt& words) const {
    Tensor losses = negative_log_probability(statistics);
    if (label_smoothing > 0) {
      const Tensor of_uniform = log_sum_of_all(statistics) - statistic(statistics, kSum) / words;
      losses = losses * (1 - label_smoothing) + of_uniform * label_smoothing;
    }
    return z_loss > 0 ? losses + log_sum_of_all(statistics).square() * z_loss : losses;
  }

  // Of each token's loss, by its statistics.
  [[nodiscard]] Tensor gradients(const Tensor& statistics, const c10::SymInt& words) const {
    Tensor of_others = log_odds_against(statistics).sigmoid();
    Tensor of_target = label_smoothing - of_others;
    if (z_loss > 0) {
      const Tensor more = log_sum_of_all(statistics) * (2 * z_loss);
      of_target = of_target + more * (1 - of_others);
      of_others = of_others + more * of_others;
    }
    const Tensor zeros = of_others.new_zeros_symint(of_others.sym_sizes());
    return at::stack({of_target, of_others, zeros, label_smoothing > 0 ? (zeros - label_smoothing) / words : zeros},
                     -1);
  }
};

}  // namespace warpgemm::ops
