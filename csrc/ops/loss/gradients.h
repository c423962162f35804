// The autograd of `_logit_statistics` and `_cross_entropy`.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "ops/common/autograd.h"
#include "ops/loss/cross_entropy.h"
#include "ops/loss/rescale.h"

namespace warpgemm::ops {

// The Functions' first inputs are x, the weight and the bias. Their saved tensors begin with those and the target.
struct SavedHead {
  static constexpr std::size_t kTensors = 4;

  static void save(const Head& head, variable_list others, AutogradContext& context) {
    others.insert(others.begin(), {head.x, head.weight, head.bias, head.target});
    context.save_for_backward(std::move(others));
    context.saved_data["codes"] =
        std::vector<std::int64_t>{head.ignore_index, code_of(head.request.arch), head.request.batch_invariant ? 1 : 0};
    context.saved_data["scale"] = head.scale;
    context.saved_data["softcap"] = head.softcap;
    save_presence(std::array{&head.x, &head.weight, &head.bias}, context);
  }

  explicit SavedHead(AutogradContext& context)
      : tensors(context.get_saved_variables()),
        wanted{.x = is_wanted(context, 0), .weight = is_wanted(context, 1), .bias = is_wanted(context, 2)} {
    const std::vector<std::int64_t> codes = context.saved_data["codes"].toIntVector();
    head = {.x = tensors[0],
            .weight = tensors[1],
            .target = tensors[3],
            .bias = tensors[2],
            .ignore_index = codes[0],
            .scale = context.saved_data["scale"].toDouble(),
            .softcap = context.saved_data["softcap"].toDouble(),
            .request = decode_request(-1, codes[1], codes[2] != 0)};
  }

  // The Function's results, from `gradient(0)` to `gradient(2)`. Its last input is the op.
  [[nodiscard]] variable_list gradients(auto gradient) const {
    return {wanted.x ? gradient(0) : Tensor(), wanted.weight ? gradient(1) : Tensor(),
            wanted.bias ? gradient(2) : Tensor(), Tensor()};
  }

  variable_list tensors;
  Wanted wanted;
  Head head;
};

struct StatisticsFunction : Function<StatisticsFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& /*x*/, const Tensor& /*weight*/,
                        const OptionalTensor& /*bias*/, const LogitStatistics& op) {
    Tensor statistics = dispatch_below_autograd<LogitStatistics>(op);
    SavedHead::save(op.head, {statistics}, *context);
    return statistics;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const SavedHead saved(*context);
    const auto [x, weight, bias] =
        dispatch<LogitStatisticsBackward>(LogitStatisticsBackward{.head = saved.head,
                                                                  .statistics = saved.tensors.back(),
                                                                  .grad_statistics = grad_outputs[0],
                                                                  .wanted = saved.wanted});
    const std::array all{x, weight, bias};
    return saved.gradients([&](std::size_t input) { return all.at(input); });
  }
};

// Forward makes the gradients, and backward scales them: in place only if it cannot run again.
struct CrossEntropyFunction : Function<CrossEntropyFunction> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                        const CrossEntropy& given) {
    CrossEntropy op = given;
    op.wanted = {.x = x.requires_grad(), .weight = weight.requires_grad(), .bias = bias && bias->requires_grad()};
    const auto [loss, of_x, of_weight, of_bias] = dispatch_below_autograd<CrossEntropy>(op);
    SavedHead::save(op.head, {of_x, of_weight, of_bias}, *context);
    context->saved_data["label_smoothing"] = op.formula.label_smoothing;
    context->saved_data["z_loss"] = op.formula.z_loss;
    context->saved_data["averages"] = op.averages;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    SavedHead saved(*context);
    if (at::GradMode::is_enabled()) {  // for a higher derivative, the gradients are made again, with a history
      const CrossEntropy op{.head = saved.head,
                            .formula = {.label_smoothing = context->saved_data["label_smoothing"].toDouble(),
                                        .z_loss = context->saved_data["z_loss"].toDouble()},
                            .averages = context->saved_data["averages"].toBool(),
                            .wanted = saved.wanted};
      const auto [loss, of_x, of_weight, of_bias] = op.reference();
      std::ranges::copy(std::array{of_x, of_weight, of_bias}, &saved.tensors[SavedHead::kTensors]);
    }
    const bool is_last_run = !at::GradMode::is_enabled() && !torch::autograd::get_current_graph_task_keep_graph();
    return saved.gradients([&](std::size_t input) {
      const Rescale op{.values = saved.tensors[SavedHead::kTensors + input], .factor = grad_outputs[0]};
      return is_last_run && op.try_in_place() ? op.values : dispatch<Rescale>(op);
    });
  }
};

inline Tensor LogitStatistics::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  return StatisticsFunction::apply(head.x, head.weight, if_defined(head.bias), *this);
}

inline LossAndGradients CrossEntropy::autograd() const {
  if (wanted.any() || any_has_tangent(tensors()) || !any_needs_gradient(tensors()))
    return differentiate_reference(*this);
  return std::tuple_cat(std::tuple(CrossEntropyFunction::apply(head.x, head.weight, if_defined(head.bias), *this)),
                        head.empty_gradients(wanted));
}

}  // namespace warpgemm::ops
