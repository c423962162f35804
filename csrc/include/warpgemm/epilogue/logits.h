// The epilogues of a language model's output layer, whose rows are tokens and whose columns are the vocabulary's
// entries, here called words.
//
// Both treat a token's target apart from its other words. When the target's probability is near 1, its gradient is
// then minus the others' sum, instead of a difference that cancels.
#pragma once

#include <bit>
#include <string_view>

#include "warpgemm/epilogue/operands.h"
#include "warpgemm/epilogue/softmax.h"

namespace warpgemm::epilogue {

// What the two share: the way from the accumulator to the logits, and to the target among them.
struct OutputLayer : Defaults {
  static constexpr bool kRequiresTma = true, kHasPaddedRows = true;

  PerColumn<"bias"> bias;                           // optional
  PerRow<"target", Precision::Accumulator> target;  // int32, which travels as the bits of a float
  int first_word = 0;                               // that of column 0
  LogitFunction function;

  WARPGEMM_DEVICE void make_logits(auto& tile) const {
    if (bias) {
      tile.for_each([&](auto subtile) {
        if (subtile.is_inside()) subtile.combine(bias, Sum());
      });
    }
    if (function.is_capped()) {
      tile.for_each([&](auto subtile) {
        if (subtile.is_inside()) subtile.transform([&](float y) { return function.capped(y); });
      });
    } else if (!function.is_identity()) {
      tile.transform([&](float y) { return function.scaled(y); });
    }
  }

  // Calls `use(index of a value, whether it is its token's target)`.
  WARPGEMM_DEVICE void each_word(auto logits, auto use) const {
    const auto targets = logits.load(target);
    const int first = first_word + logits.first_column();
    WARPGEMM_UNROLL
    for (int i = 0; i < logits.kValues; ++i)
      use(i, std::bit_cast<int>(targets.values[i]) - first == logits.column_offset(i));
  }
};

// Reduces the logits to their statistics. It never stores the logits, but may store their exponentials.
struct Logits : OutputLayer {
  static constexpr std::string_view kName = "logits";

  RowReduction<"sums", Sum> sums;                      // optional; of all logits
  RowReduction<"summaries", OnlineSoftmax> summaries;  // of all but the target's
  // Optional: exp(logit - shift) times the cap's slope, and zero at the target. But for one factor a row, that is the
  // gradient.
  TileOutput<"exponentials"> exponentials;
  PerRow<"shift", Precision::Accumulator> shift;

  using Operands = OperandList<&Logits::bias, &Logits::target, &Logits::sums, &Logits::summaries, &Logits::shift,
                               &Logits::exponentials>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    const auto itself = [](float logit) { return logit; };
    make_logits(tile);
    if (sums) tile.reduce_rows(sums, itself);
    tile.for_each([&](auto logits) {
      if (logits.is_inside())
        each_word(logits,
                  [&](int i, bool is_target) { logits[i] = is_target ? kMaskedLogit : finite_logit(logits[i]); });
      logits.reduce_rows(summaries, itself);
    });
    if (!exponentials) return;
    const auto store = [&](auto of_logit) {
      tile.for_each([&](auto logits) {
        logits.combine(shift, of_logit);
        logits.store(exponentials);
      });
    };
    if (function.is_capped())
      return store([&](float logit, float own) { return fast_exp(logit - own) * function.slope(logit); });
    store([](float logit, float own) { return fast_exp(logit - own); });
  }
};

// Recomputes the logits, and stores their gradient. With d = logit - log_sum, that is the cap's slope times
//
//   of_target + of_all                                 at the target
//   exp(d) * (of_others + of_logs * d) + of_all        elsewhere
struct LogitGradient : OutputLayer {
  static constexpr std::string_view kName = "logit_gradient";

  PerRow<"log_sum", Precision::Accumulator> log_sum;  // of the words other than the target
  PerRow<"of_target", Precision::Accumulator> of_target;
  PerRow<"of_others", Precision::Accumulator> of_others;
  PerRow<"of_logs", Precision::Accumulator> of_logs;
  PerRow<"of_all", Precision::Accumulator> of_all;
  TileOutput<"gradient"> gradient;

  using Self = LogitGradient;
  using Operands = OperandList<&Self::bias, &Self::target, &Self::log_sum, &Self::of_target, &Self::of_others,
                               &Self::of_logs, &Self::of_all, &Self::gradient>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    make_logits(tile);
    tile.for_each([&](auto logits) {
      const auto log_sums = logits.load(log_sum), at_target = logits.load(of_target), others = logits.load(of_others),
                 logs = logits.load(of_logs), all = logits.load(of_all);
      each_word(logits, [&](int i, bool is_target) {
        const float logit = finite_logit(logits[i]), d = logit - log_sums.values[i];
        const float own = is_target ? at_target.values[i] : fast_exp(d) * fmaf(logs.values[i], d, others.values[i]);
        logits[i] = (own + all.values[i]) * function.slope(logit);
      });
      logits.store(gradient);
    });
  }
};

// For a pass: multiplies by a factor in device memory, in fp32.
struct Rescale : Defaults {
  PerRow<"factor", Precision::Accumulator> factor;
  TileOutput<"output"> output;

  using Operands = OperandList<&Rescale::factor, &Rescale::output>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    tile.combine(factor, [](auto value, auto own) { return value * own; });
    tile.store(output);
  }
};

}  // namespace warpgemm::epilogue
