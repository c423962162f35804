// The public ops `linear_cross_entropy` and `linear_log_probs`.
#include "ops/loss/gradients.h"

namespace warpgemm::ops {

namespace {

Head head_of(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
             std::optional<double> softcap, const plan::Request& request, std::string_view op) {
  TORCH_CHECK_VALUE(!softcap || (*softcap > 0 && std::isfinite(*softcap)), "warpgemm.", op,
                    ": softcap must be None or positive and finite, not ", softcap.value_or(0));
  const bool holds_indices = at::isIntegralType(target.scalar_type(), /*includeBool=*/false);
  return {.x = autocast(x),
          .weight = autocast(weight),
          .target = holds_indices ? target.to(at::kLong) : target,
          .bias = autocast(bias),
          .softcap = softcap.value_or(0),
          .request = request};
}

// `formula` of each token's statistics.
Tensor of_each_token(const Tensor& statistics, const Head& head, auto formula) {
  if (!reference::elements_go_by_rows(statistics, head.request.batch_invariant)) return formula(statistics);
  const auto of_row = [&](std::int64_t /*number*/, const Tensor& row) { return formula(row); };
  return reference::row_by_row(head.target.unsqueeze(-1).sizes(), of_row, statistics).squeeze(-1);
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                            std::int64_t ignore_index, std::string_view reduction, double label_smoothing,
                            std::optional<double> softcap, double logit_scale, double z_loss,
                            std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = "linear_cross_entropy";
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", "warpgemm.", op, ": reduction '",
                    reduction, "' is unknown; use 'mean', 'sum' or 'none'");
  TORCH_CHECK_VALUE(std::isfinite(logit_scale), "warpgemm.", op, ": logit_scale must be finite, not ", logit_scale);
  CrossEntropy loss{.head = head_of(x, weight, target, bias, softcap, request_under_modes(arch, batch_invariant), op),
                    .formula = {.label_smoothing = label_smoothing, .z_loss = z_loss},
                    .averages = reduction == "mean"};
  Head& head = loss.head;
  head.ignore_index = ignore_index;
  head.scale = logit_scale;
  head.check(op);
  loss.formula.check(op);

  const reference::NoAutocast no_autocast;
  if (reduction != "none")
    return std::get<0>(loss.takes_three_products() ? dispatch<CrossEntropy>(loss) : loss.reference());
  const auto formula = [&](const Tensor& statistics) { return loss.formula.losses(statistics, weight.sym_size(0)); };
  return of_each_token(loss.statistics(), head, formula).where(head.target != ignore_index, 0);
}

// The entropies are empty unless they are asked for.
TensorPair linear_log_probs(const Tensor& x, const Tensor& weight, const Tensor& target, const OptionalTensor& bias,
                            double temperature, std::optional<double> softcap, bool entropy,
                            std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = "linear_log_probs";
  TORCH_CHECK_VALUE(temperature > 0 && std::isfinite(temperature), "warpgemm.", op,
                    ": temperature must be positive and finite, not ", temperature);
  Head head = head_of(x, weight, target, bias, softcap, request_under_modes(arch, batch_invariant), op);
  head.scale = 1 / temperature;
  head.softcap /= temperature;  // the temperature divides the capped logits
  head.check(op);
  head.target = head.target.clamp_min(-1);  // so that no token is ignored

  const reference::NoAutocast no_autocast;
  const Tensor statistics = dispatch<LogitStatistics>(LogitStatistics{.head = head});
  return {-of_each_token(statistics, head, negative_log_probability),
          entropy ? of_each_token(statistics, head, entropy_of) : statistics.new_empty({0})};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<LogitStatistics>(library);
  define_private<LogitStatisticsBackward>(library);
  define_private<CrossEntropy>(library);
  define_private<Rescale>(library);
  define_public<linear_cross_entropy>(
      library,
      "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, int ignore_index=-100, "
      "str reduction='mean', float label_smoothing=0.0, float? softcap=None, float logit_scale=1.0, float z_loss=0.0, "
      "int? arch=None, bool batch_invariant=False) -> Tensor");
  define_public<linear_log_probs>(
      library,
      "linear_log_probs(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, *, float temperature=1.0, "
      "float? softcap=None, bool entropy=False, int? arch=None, bool batch_invariant=False) -> (Tensor, Tensor)");
}

}  // namespace warpgemm::ops
