// What the autograd Functions share. Gradients are made of private ops, so they run on our kernels, can be traced by
// torch.compile, and are differentiable in turn.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/custom_function.h>

#include <bit>

#include "ops/common/modes.h"
#include "ops/common/op.h"

namespace warpgemm::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The base of our Functions. Compiled autograd may trace them.
template <class Derived>
struct Function : torch::autograd::Function<Derived> {  // NOLINT(bugprone-crtp-constructor-accessibility)
  static constexpr bool is_traceable = true;
};

// Whether a public op may apply a Function itself. torch.func and forward-mode AD cannot follow one; the private ops
// give them ATen's formulas. And a tracer that keeps the public op whole asks for its shapes from below autograd.
inline bool can_record_function(Tensors inputs) {
  return any_needs_gradient(inputs) && !any_has_tangent(inputs) && !is_under_torch_func() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

// Autograd numbers only the inputs that are present. These two functions number them all, in the order of `inputs`.
inline void save_presence(Tensors inputs, AutogradContext& context) {
  std::uint64_t present = 0;
  for (std::size_t input = 0; input < inputs.size(); ++input) present |= (inputs[input]->defined() ? 1U : 0U) << input;
  context.saved_data["present"] = static_cast<std::int64_t>(present);
}

inline bool is_wanted(AutogradContext& context, unsigned input) {
  const auto present = static_cast<std::uint64_t>(context.saved_data["present"].toInt());
  const std::uint64_t own = std::uint64_t{1} << input;
  return (present & own) != 0 && context.needs_input_grad(std::popcount(present & (own - 1)));
}

// A checkpoint stops recomputing as soon as the last tensor has been saved. PyTorch's own products save their operands
// before they run, so the last of them is never recomputed; a Function saves after `forward`. So while hooks watch what
// is saved, a Function that saves only its inputs returns a placeholder, and the product runs afterwards.
inline bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

// Gives the real value the placeholder's history.
struct FillPlaceholder : Function<FillPlaceholder> {
  static Tensor forward(AutogradContext* context, const Tensor& /*placeholder*/, c10::function_ref<Tensor()> compute) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    return compute();
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& grad_outputs) {
    return {grad_outputs[0], Tensor()};
  }
};

}  // namespace warpgemm::ops
