// The op `_cross_entropy`: a summed or averaged loss together with its gradients, in three products.
//
// The logits' gradient is exp(logit - log_sum), and log_sum is not known until a row is complete. So the epilogue
// stores exp(logit - shift) for a shift near it, and the missing factor, one number a token, goes to x's gradient after
// its product, and to x before the weight's. So unless the products are left to ATen, no pass reads the logits. This
// needs the range of bf16.
#pragma once

#include "ops/loss/statistics.h"

namespace warpgemm::ops {

using LossAndGradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

struct CrossEntropy {
  static constexpr const char* kSchema =
      "_cross_entropy" WARPGEMM_HEAD_ARGUMENTS
      ", float label_smoothing, float z_loss, bool averages, bool wants_x, bool wants_weight, bool wants_bias) -> "
      "(Tensor, Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = kLogitsAndGradients;

  Head head;
  CrossEntropyFormula formula;
  bool averages = true;
  Wanted wanted;

  [[nodiscard]] std::array<const Tensor*, 3> tensors() const { return {&head.x, &head.weight, &head.bias}; }

  // Label smoothing adds the same to each word's gradient, which takes no product, unless a cap then scales each.
  [[nodiscard]] bool takes_three_products() const {
    return head.x.scalar_type() == at::kBFloat16 && (formula.label_smoothing == 0 || head.softcap == 0);
  }

  static CrossEntropy decode(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                             std::int64_t ignore_index, double scale, double softcap, std::int64_t arch,
                             bool batch_invariant, double label_smoothing, double z_loss, bool averages, bool wants_x,
                             bool wants_weight, bool wants_bias) {
    const std::string_view op = "_cross_entropy";
    const CrossEntropyFormula formula{.label_smoothing = label_smoothing, .z_loss = z_loss};
    formula.check(op);
    return {.head = Head::decode(x, weight, target, bias, ignore_index, scale, softcap, arch, batch_invariant, op),
            .formula = formula,
            .averages = averages,
            .wanted = {.x = wants_x, .weight = wants_weight, .bias = wants_bias}};
  }

  [[nodiscard]] auto encode() const {
    return head.encode_with(std::tuple(formula.label_smoothing, formula.z_loss, averages), wanted.encode());
  }

  [[nodiscard]] LossAndGradients meta() const {
    return std::tuple_cat(std::tuple(empty_result(head.x, {}, head.wide_dtype())), head.empty_gradients(wanted));
  }

  // With no token to count, the mean is NaN and its gradients are zero, as in PyTorch.
  [[nodiscard]] Tensor reduced(const Tensor& statistics, const Tensor& is_counted) const {
    const Tensor total = formula.losses(statistics, head.weight.sym_size(0)).where(is_counted, 0).sum();
    return averages ? total / is_counted.sum() : total;
  }

  // The loss's derivative by each token's own loss.
  [[nodiscard]] Tensor token_weights(const Tensor& is_counted) const {
    const Tensor ones = is_counted.to(head.wide_dtype());
    return averages ? ones / is_counted.sum().clamp_min(1) : ones;
  }

  [[nodiscard]] Tensor statistics() const {
    return dispatch<LogitStatistics>(LogitStatistics{.head = head, .wants_sum = formula.label_smoothing > 0});
  }

  // In four products.
  [[nodiscard]] LossAndGradients reference() const {
    const reference::NoAutocast no_autocast;
    const Tensor own = statistics();
    const Tensor is_counted = head.target != head.ignore_index;
    if (!wanted.any()) return std::tuple_cat(std::tuple(reduced(own, is_counted)), head.empty_gradients(wanted));
    const Tensor gradient = formula.gradients(own, head.weight.sym_size(0)) * token_weights(is_counted).unsqueeze(-1);
    const LogitStatisticsBackward backward{
        .head = head, .statistics = own, .grad_statistics = gradient, .wanted = wanted};
    return std::tuple_cat(std::tuple(reduced(own, is_counted)), dispatch<LogitStatisticsBackward>(backward));
  }

  [[nodiscard]] LossAndGradients cuda() const;
  [[nodiscard]] LossAndGradients autograd() const;  // in gradients.h
};

// One run of the op on the GPU, a chunk of tokens at a time.
class ChunkedCrossEntropy {
 public:
  explicit ChunkedCrossEntropy(const CrossEntropy& op)
      : op_(op),
        sorted_(op.head),
        words_(op.head.weight.size(0)),
        smooths_(op.formula.label_smoothing > 0),
        token_weights_(op.token_weights(sorted_.is_counted()) * op.head.scale),
        statistics_(sorted_.gpu().allocate({sorted_.tokens(), kStatistics}, at::kFloat)),
        factors_(statistics_.new_zeros(statistics_.sizes())),
        chunks_(sorted_.chunks(kChunkBytes, bytes_a_token())) {
    std::tie(grad_x_, grad_weight_, std::ignore) = op.head.empty_gradients(op.wanted);
    if (op.wanted.bias) grad_bias_ = statistics_.new_zeros({words_});
    if (op.wanted.x && smooths_) weight_sums_ = op.head.weight.sum(0, /*keepdim=*/false, at::kFloat);
    const bool needs_fp32 = op.wanted.weight && chunks_.size() > kMostRoundings;
    weight_total_ = needs_fp32 ? sorted_.gpu().allocate(grad_weight_.sizes(), at::kFloat) : grad_weight_;
  }

  LossAndGradients run() {
    const Tensor buffer = sorted_.allocate_padded(chunks_.front().count, words_);
    for (const TokenChunk& chunk : chunks_) {
      const Tensor exponentials = buffer.narrow(0, 0, chunk.count);
      const Tensor x = sorted_.gather(chunk, chunk.own(statistics_));
      find_factors(chunk, store_exponentials(chunk, x, exponentials));
      if (op_.wanted.x) multiply_for_x(chunk, exponentials);
      if (op_.wanted.weight) multiply_for_weight(chunk, x, exponentials);
      if (op_.wanted.bias) grad_bias_ += sorted_.weighted_sum(chunk, exponentials, factor(chunk, kOfExponentials));
    }
    // The targets' terms are the largest, so they are added last, in fp32, and rounded only once.
    if (op_.wanted.bias) grad_bias_ += factors_.select(1, kOfAll).sum();
    if (op_.wanted.weight || op_.wanted.bias)
      sorted_.add_target_rows(factors_, op_.wanted.weight ? grad_weight_ : Tensor(), grad_bias_);
    return {op_.reduced(statistics_, sorted_.is_counted()), grad_x_, grad_weight_,
            op_.wanted.bias ? grad_bias_.to(grad_x_.scalar_type()) : grad_x_.new_empty({0})};
  }

 private:
  enum Factor : std::uint8_t { kOfExponentials, kOfTarget, kOfAll };  // as in pass::TokenFactors

  // Each chunk reads and writes the whole gradient of the weight, so they are as large as memory allows. With more
  // chunks than kMostRoundings, that gradient is added up in fp32.
  static constexpr std::int64_t kChunkBytes = 1100 * kMiB;
  static constexpr std::size_t kMostRoundings = 4;
  // Beyond this, the exponentials' products could overflow, and x times their factor could underflow.
  static constexpr double kLargestExponent = 50;

  // The exponentials and x, beside either the runs' statistics or x's gradient in fp32.
  [[nodiscard]] std::int64_t bytes_a_token() const {
    const std::int64_t width = op_.head.x.size(-1);
    return (2 * (words_ + width)) + std::max((smooths_ ? 12 : 8) * sorted_.runs(), 4 * width);
  }

  [[nodiscard]] Tensor factor(const TokenChunk& chunk, Factor which) const {
    return chunk.own(factors_).select(1, which);
  }

  // Returns the shift. The target's logit serves as that, unless its loss is vast. Then the product runs again with
  // that token's log_sum; otherwise its limit is zero, and the second launch ends at once.
  [[nodiscard]] Tensor store_exponentials(const TokenChunk& chunk, const Tensor& x, const Tensor& exponentials) const {
    const Tensor statistics = chunk.own(statistics_);
    if (sorted_.stores_logits()) {
      sorted_.reduce_stored_logits(chunk, x, exponentials, statistics, smooths_, /*stores_exponentials=*/true);
      return statistic(statistics, kLogSum);
    }
    const auto epilogue_with = [&](const Tensor& shift) {
      epilogue::Logits epilogue{sorted_.output_layer(chunk)};
      epilogue.exponentials = matrix_of(exponentials);
      epilogue.shift = column_of(shift);
      return epilogue;
    };
    const Tensor guess =
        statistic(statistics, kTargetLogit).where(chunk.own(sorted_.is_counted()), -epilogue::kMaskedLogit);
    sorted_.reduce_logits(chunk, x, chunk.limit, epilogue_with(guess), statistics, smooths_);

    const Tensor is_too_low = log_odds_against(statistics) > kLargestExponent;
    Tensor shift = statistic(statistics, kLogSum).where(is_too_low, guess);
    sorted_.reduce_logits(chunk, x, chunk.limit * is_too_low.any(), epilogue_with(shift), {}, false);
    return shift;
  }

  void find_factors(const TokenChunk& chunk, const Tensor& shift) const {
    const Tensor statistics = chunk.own(statistics_);
    const Tensor gradient = op_.formula.gradients(statistics, words_) * chunk.own(token_weights_).unsqueeze(1);
    const Tensor exponent = (shift - statistic(statistics, kLogSum)).clamp_max_(kLargestExponent);
    factor(chunk, kOfExponentials).copy_(statistic(gradient, kLogSum) * exponent.exp_());
    factor(chunk, kOfTarget)
        .copy_(op_.head.times_slope(statistic(gradient, kTargetLogit), statistic(statistics, kTargetLogit)));
    if (smooths_) factor(chunk, kOfAll).copy_(statistic(gradient, kSum));
  }

  void multiply_for_x(const TokenChunk& chunk, const Tensor& exponentials) const {
    const Tensor products = sorted_.gpu().allocate({chunk.count, op_.head.x.size(-1)}, at::kFloat);
    sorted_.accumulate(exponentials, op_.head.weight.t(), {.total = products, .row_limit = chunk.limit});
    sorted_.scatter(chunk, products, grad_x_, chunk.own(factors_), weight_sums_);
  }

  // It scales x in place.
  void multiply_for_weight(const TokenChunk& chunk, const Tensor& x, const Tensor& exponentials) const {
    const Tensor& total = &chunk == &chunks_.back() ? grad_weight_ : weight_total_;
    // Every token that counts has the same `of_all`, and a chunk that has any begins with one.
    const Tensor of_all =
        smooths_ ? (x.sum(0, /*keepdim=*/false, at::kFloat) * factor(chunk, kOfAll)[0]).to(x.scalar_type()) : Tensor();
    sorted_.gpu().launch_pass(
        pass::StoredAccumulator{.extent = extent_of(x), .first = matrix_of(x)},
        epilogue::Rescale{.factor = column_of(factor(chunk, kOfExponentials)), .output = matrix_of(x)},
        data_type(x.scalar_type()));
    sorted_.accumulate(exponentials.t(), x.t(),
                       {.total = total,
                        .earlier = chunk.first > 0 ? weight_total_ : Tensor(),
                        .bias = of_all,
                        .k_limit = chunk.limit});
  }

  const CrossEntropy& op_;
  SortedHead sorted_;
  std::int64_t words_;
  bool smooths_;
  Tensor token_weights_, statistics_, factors_;  // each has a row for each sorted token
  std::vector<TokenChunk> chunks_;
  Tensor grad_x_, grad_weight_, grad_bias_, weight_total_, weight_sums_;
};

inline LossAndGradients CrossEntropy::cuda() const {
  if (!wanted.any() || !takes_three_products() || !SortedHead::has_kernels(head)) return reference();
  const reference::NoAutocast no_autocast;
  return ChunkedCrossEntropy(*this).run();
}

}  // namespace warpgemm::ops
