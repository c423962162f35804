// The arguments of the passes around the loss's products.
#pragma once

#include <climits>
#include <cstdint>

#include "warpgemm/core/matrix.h"
#include "warpgemm/epilogue/softmax.h"

namespace warpgemm::pass {

// A token's statistics, from which every loss is made.
struct alignas(16) Statistics {
  float target_logit;
  float log_sum, entropy;  // of the softmax over the other words
  float sum;               // of all logits
};

// Some of a batch's tokens, sorted by their targets, so that those that are ignored come last.
struct SortedTokens {
  static constexpr int kIgnored = INT_MAX;

  int count;
  const int* targets;        // each a word; `words` for a target out of range; or kIgnored
  const std::int64_t* rows;  // each token's row of x. Those from `x_rows` on are padding
  int words, x_rows, width;  // the output layer's sizes
};

// Copies the tokens' rows of x, with zeros for the ignored ones. With `statistics`, it also gives each target's logit,
// which is NaN for a target out of range.
struct GatherTokens {
  SortedTokens tokens;
  Matrix x, weight, bias, gathered;
  epilogue::LogitFunction function;
  Statistics* statistics = nullptr;
};

// Combines what epilogue::Logits gave for each run of columns. The runs of one token lie `tokens.count` apart.
struct CombineRuns {
  SortedTokens tokens;
  const epilogue::SoftmaxSummary* summaries;
  const float* sums;  // optional
  Statistics* statistics;
};

// Completes the statistics from the output layer's results, whose rows are padded to whole vectors. It may replace
// those by epilogue::Logits' exponentials, with log_sum as the shift.
struct SoftmaxRows {
  SortedTokens tokens;
  Matrix logits;
  epilogue::LogitFunction function;
  Statistics* statistics;
  bool wants_sum, stores_exponentials;
};

// What completes a gradient that was made from epilogue::Logits' exponentials. The logits' gradient is
//
//   of_exponentials * exponentials + of_target * (1 at the target) + of_all
struct alignas(16) TokenFactors {
  float of_exponentials, of_target, of_all, unused;
};

// Rounds the tokens' fp32 `products` into their rows of x's gradient, and writes zeros for the ignored ones. With
// `factors`, the products are those of the exponentials.
struct ScatterInputGradient {
  SortedTokens tokens;
  Matrix products, grad_x;
  const TokenFactors* factors = nullptr;
  Matrix weight;
  Matrix weight_sums;  // optional, fp32: the sum of the weight's rows
};

// Adds each token's `of_target` times its row of x to its target's row of the weight's gradient, in a fixed order.
struct AddTargetRows {
  SortedTokens tokens;
  const TokenFactors* factors;
  Matrix x;
  Matrix grad_weight, grad_bias;  // each optional; the second is fp32
};

// Multiplies a matrix by a number in device memory. If that is 1, it touches nothing.
struct ScaleInPlace {
  Matrix values;
  Extent extent;
  const float* factor;
};

}  // namespace warpgemm::pass
