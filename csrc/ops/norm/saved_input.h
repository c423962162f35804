// Keeps a layer's input for its weight's gradient. A large input that an RMSNorm made is computed again instead, from
// what the norm's own node holds anyway. That is a seventh of a Llama's activations, for under one percent of its time.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/norm/norm.h"

namespace warpgemm::ops {

struct SavedInput {
  static constexpr std::int64_t kFewestBytes = std::int64_t{24} * 1024 * 1024;  // that are worth another launch

  Tensor x;       // the input, or the norm's
  Tensor weight;  // the norm's, if it is to run again

  // The caller saves both tensors.
  static SavedInput of(const Tensor& input, bool is_needed, AutogradContext& context) {
    if (!is_needed) return {};
    // Hooks on saved tensors, such as a checkpoint's, and tracers decide for themselves what to keep.
    const bool is_plain = !has_saved_tensor_hooks() && !at::isTensorSubclassLike(input);
    auto* node = dynamic_cast<torch::autograd::CppNode<NormFunction>*>(input.grad_fn().get());
    if (!is_plain || node == nullptr || input.output_nr() != 0 || input._version() != 0 ||
        input.numel() * input.element_size() < kFewestBytes)
      return {.x = input};
    auto& formula = node->ctx_.saved_data;
    const variable_list saved = formula["can_repeat"].toBool() ? still_saved(node->ctx_) : variable_list();
    if (saved.empty()) return {.x = input};
    context.saved_data["norm_eps"] = formula["eps"];
    context.saved_data["norm_weight_offset"] = formula["weight_offset"];
    context.saved_data["norm_dtype"] = code_of(input.scalar_type());
    return {.x = saved[0], .weight = saved[1]};
  }

  [[nodiscard]] Tensor restored(AutogradContext& context) const {
    if (!weight.defined()) return x;
    auto& data = context.saved_data;
    const NormFormula formula{
        .weight = weight, .eps = data["norm_eps"].toDouble(), .weight_offset = data["norm_weight_offset"].toDouble()};
    return std::get<0>(
        dispatch<Norm>(Norm{.x = x, .formula = formula, .out_dtype = decode_dtype(data["norm_dtype"].toInt())}));
  }

 private:
  // Nothing if a backward pass has released the norm's tensors, if they have been changed, or if FSDP has freed one.
  static variable_list still_saved(const AutogradContext& norm) {
    try {
      variable_list saved = norm.get_saved_variables();
      const auto has_memory = [](const Tensor& tensor) { return tensor.numel() > 0 && tensor.storage().nbytes() > 0; };
      return std::ranges::all_of(saved, has_memory) ? saved : variable_list();
    } catch (const c10::Error&) {
      return {};
    }
  }
};

}  // namespace warpgemm::ops
