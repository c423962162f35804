// The ops `_logit_statistics` and `_logit_statistics_backward`. They serve any loss and any gradient for each token, in
// four products: the backward pass makes the logits again.
#pragma once

#include "ops/loss/sorted_head.h"

namespace warpgemm::ops {

// It returns each token's statistics, [..., kStatistics]. Their sum is zero unless it is wanted.
struct LogitStatistics {
  static constexpr const char* kSchema = "_logit_statistics" WARPGEMM_HEAD_ARGUMENTS ", bool wants_sum) -> Tensor";
  static constexpr std::array kProducts = {kLogitsAndGradients[0]};

  Head head;
  bool wants_sum = false;

  [[nodiscard]] std::array<const Tensor*, 3> tensors() const { return {&head.x, &head.weight, &head.bias}; }

  static LogitStatistics decode(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                                std::int64_t ignore_index, double scale, double softcap, std::int64_t arch,
                                bool batch_invariant, bool wants_sum) {
    return {.head = Head::decode(x, weight, target, bias, ignore_index, scale, softcap, arch, batch_invariant,
                                 "_logit_statistics"),
            .wants_sum = wants_sum};
  }

  [[nodiscard]] auto encode() const { return head.encode_with(std::tuple(wants_sum)); }
  [[nodiscard]] Tensor meta() const { return empty_result(head.x, head.statistics_sizes(), head.wide_dtype()); }
  [[nodiscard]] Tensor reference() const { return reference::statistics(head, wants_sum); }

  [[nodiscard]] Tensor cuda() const {
    constexpr std::int64_t kChunkBytes = 256 * kMiB;
    if (!SortedHead::has_kernels(head)) return reference();
    const reference::NoAutocast no_autocast;
    const SortedHead sorted(head);
    const Tensor statistics = sorted.gpu().allocate({sorted.tokens(), kStatistics}, at::kFloat);
    const std::int64_t words = head.weight.size(0),
                       logit_bytes = sorted.stores_logits() ? 2 * words : 12 * sorted.runs();
    for (const TokenChunk& chunk : sorted.chunks(kChunkBytes, logit_bytes + (2 * head.x.size(-1)))) {
      const Tensor own = chunk.own(statistics), x = sorted.gather(chunk, own);
      if (sorted.stores_logits()) {
        sorted.reduce_stored_logits(chunk, x, sorted.allocate_padded(chunk.count, words), own, wants_sum,
                                    /*stores_exponentials=*/false);
      } else {
        sorted.reduce_logits(chunk, x, chunk.limit, {sorted.output_layer(chunk)}, own, wants_sum);
      }
    }
    return at::_unsafe_view_symint(sorted.unsorted(statistics), head.statistics_sizes());
  }

  [[nodiscard]] Tensor autograd() const;  // in gradients.h
};

// It takes a chunk of the words at a time, so that each part of the weight's gradient is written once.
struct LogitStatisticsBackward {
  static constexpr const char* kSchema = "_logit_statistics_backward" WARPGEMM_HEAD_ARGUMENTS
                                         ", Tensor statistics, Tensor incoming, bool wants_x, bool wants_weight, bool "
                                         "wants_bias) -> (Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = kLogitsAndGradients;

  Head head;
  Tensor statistics, grad_statistics;
  Wanted wanted;

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const {
    return {&head.x, &head.weight, &head.bias, &statistics, &grad_statistics};
  }

  static LogitStatisticsBackward decode(const Tensor& x, const Tensor& weight, const Tensor& target,
                                        const OptionalTensor& bias, std::int64_t ignore_index, double scale,
                                        double softcap, std::int64_t arch, bool batch_invariant,
                                        const Tensor& statistics, const Tensor& grad_statistics, bool wants_x,
                                        bool wants_weight, bool wants_bias) {
    const std::string_view op = "_logit_statistics_backward";
    Head head = Head::decode(x, weight, target, bias, ignore_index, scale, softcap, arch, batch_invariant, op);
    check_alike(statistics, "statistics", head.statistics_sizes(), head.wide_dtype(), x.device(), op);
    check_alike(grad_statistics, "incoming", statistics, op);
    return {.head = std::move(head),
            .statistics = statistics,
            .grad_statistics = grad_statistics,
            .wanted = {.x = wants_x, .weight = wants_weight, .bias = wants_bias}};
  }

  [[nodiscard]] auto encode() const {
    return head.encode_with(std::tuple(statistics, grad_statistics), wanted.encode());
  }
  [[nodiscard]] TensorTriple meta() const { return head.empty_gradients(wanted); }

  [[nodiscard]] TensorTriple reference() const {
    return reference::head_gradients(head, statistics, grad_statistics, wanted);
  }

  [[nodiscard]] TensorTriple cuda() const {
    if (!SortedHead::has_kernels(head)) return reference();
    const reference::NoAutocast no_autocast;
    const SortedHead sorted(head);
    const TokenChunk all = sorted.chunks(INT64_MAX, 1).front();
    const Tensor own = sorted.sorted(as_rows(statistics));
    const Tensor incoming = sorted.sorted(as_rows(grad_statistics)) * head.scale;
    const reference::LogitCoefficients coefficients(own, incoming.where(sorted.is_counted().unsqueeze(1), 0));
    const Tensor log_sum = statistic(own, kLogSum).where(sorted.is_counted(), -epilogue::kMaskedLogit);

    const Tensor x = sorted.gather(all);
    const Tensor products = sorted.gpu().allocate(x.sizes(), at::kFloat, wanted.x);
    const auto [grad_x, grad_weight, grad_bias] = meta();
    const std::int64_t words = head.weight.size(0);
    const Tensor buffer = sorted.allocate_padded(all.count, words_a_chunk(all.count));
    for (std::int64_t first = 0; first < words; first += buffer.size(1)) {
      const auto own_words = [&](const Tensor& of_all) { return of_all.slice(0, first, first + buffer.size(1)); };
      const Tensor weight = own_words(head.weight);
      const Tensor gradient = buffer.narrow(1, 0, weight.size(0));
      const epilogue::LogitGradient epilogue{sorted.output_layer(all, first),
                                             column_of(log_sum),
                                             column_of(coefficients.of_target),
                                             column_of(coefficients.of_others),
                                             column_of(coefficients.of_logs),
                                             column_of(coefficients.of_all),
                                             matrix_of(gradient)};
      sorted.differentiate_logits(all, x, weight, epilogue, gradient);
      if (wanted.x)
        sorted.accumulate(gradient, weight.t(),
                          {.total = products, .earlier = first > 0 ? products : Tensor(), .row_limit = all.limit});
      if (wanted.weight)
        sorted.accumulate(gradient.t(), x.t(), {.total = own_words(grad_weight), .k_limit = all.limit});
      if (wanted.bias) own_words(grad_bias).copy_(sorted.weighted_sum(all, gradient, sorted.is_counted()));
    }
    if (wanted.x) sorted.scatter(all, products, grad_x);
    return {grad_x, grad_weight, grad_bias};
  }

  // Equal chunks. Shorter than kFewest, they would spend their time on adding to x's gradient.
  [[nodiscard]] std::int64_t words_a_chunk(std::int64_t tokens) const {
    constexpr std::int64_t kChunkBytes = 768 * kMiB, kFewest = 2048, kMultiple = 768;
    const std::int64_t words = head.weight.size(0);
    const std::int64_t chunks = ceil_div(words, std::max(kChunkBytes / 2 / tokens, kFewest));
    return std::min(round_up(ceil_div(words, chunks), kMultiple), words);
  }
};

}  // namespace warpgemm::ops
