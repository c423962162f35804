// The arithmetic of a softmax over a vocabulary, which the loss's epilogues and passes share.
#pragma once

#include <cmath>

#include "warpgemm/epilogue/math.h"

namespace warpgemm::epilogue {

// Stands for a logit of minus infinity, which would give NaN wherever it is multiplied by its probability of zero.
inline constexpr float kMaskedLogit = -1e20F;

WARPGEMM_HOST_DEVICE float fast_exp(float x) { return FastMath::exp(x * static_cast<float>(FastMath::kExponentScale)); }

// Unlike fmaxf, it keeps NaN.
WARPGEMM_HOST_DEVICE float finite_logit(float logit) { return logit < kMaskedLogit ? kMaskedLogit : logit; }

// From the output layer's result y to a logit: scale * y, or with a cap, cap * tanh(scale * y / cap).
class LogitFunction {
 public:
  LogitFunction() = default;
  LogitFunction(double scale, double cap)
      : factor_(static_cast<float>(cap > 0 ? scale / cap : scale)),
        cap_(static_cast<float>(cap)),
        over_cap_(static_cast<float>(cap > 0 ? 1 / cap : 0)) {}

  [[nodiscard]] WARPGEMM_HOST_DEVICE bool is_capped() const { return cap_ > 0; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE bool is_identity() const { return !is_capped() && factor_ == 1; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE float scaled(float y) const { return factor_ * y; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE float capped(float y) const { return cap_ * FastMath::tanh(factor_ * y); }

  // The cap's derivative where it gave this logit, which must be finite.
  [[nodiscard]] WARPGEMM_HOST_DEVICE float slope(float logit) const {
    const float share = logit * over_cap_;
    return fmaxf(fmaf(-share, share, 1), 0);
  }

 private:
  float factor_ = 1, cap_ = 0, over_cap_ = 0;
};

// All that the loss needs of some logits: the logarithm of their exponentials' sum, and their mean under their softmax.
struct alignas(8) SoftmaxSummary {
  float log_sum, mean;
};

// A row reduction to a SoftmaxSummary in one pass, which rescales its sums whenever it meets a new maximum.
struct OnlineSoftmax {
  struct Partial {
    float maximum, of_weights, of_weighted_logits;  // a logit's weight is exp(logit - maximum)

    WARPGEMM_HOST_DEVICE explicit Partial(float logit) : Partial(logit, 1, logit) {}
    WARPGEMM_HOST_DEVICE explicit Partial(SoftmaxSummary summary) : Partial(summary.log_sum, 1, summary.mean) {}
    WARPGEMM_HOST_DEVICE Partial(float maximum, float of_weights, float of_weighted_logits)
        : maximum(maximum), of_weights(of_weights), of_weighted_logits(of_weighted_logits) {}

    [[nodiscard]] WARPGEMM_HOST_DEVICE SoftmaxSummary result() const {
      constexpr auto kLn2 = static_cast<float>(1 / FastMath::kExponentScale);
      return {fmaf(arch::log2(of_weights), kLn2, maximum), of_weighted_logits * FastMath::reciprocal(of_weights)};
    }
  };

  static constexpr float kIdentity = kMaskedLogit;

  // Only the side with the lower maximum is rescaled, so one exponential serves.
  WARPGEMM_HOST_DEVICE Partial operator()(Partial first, Partial second) const {
    const float rise = second.maximum - first.maximum, ratio = fast_exp(-fabsf(rise));
    const float of_first = rise > 0 ? ratio : 1, of_second = rise > 0 ? 1 : ratio;
    return {fmaxf(first.maximum, second.maximum), fmaf(first.of_weights, of_first, second.of_weights * of_second),
            fmaf(first.of_weighted_logits, of_first, second.of_weighted_logits * of_second)};
  }
};

}  // namespace warpgemm::epilogue
