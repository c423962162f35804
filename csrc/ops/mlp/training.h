// In training, an MLP is two autograd nodes, cut at the pre-activations:
//
//   x --[ Expand ]--> z, u --[ Contract: activation(z) * u, then the down layer ]--> y
//
// Forward, Expand's kernel also makes the hidden values, and hands them to Contract outside the graph. Backward,
// Contract's first product applies the derivative in its epilogue, and makes the hidden values again for the down
// weight's gradient. Each node saves only its own inputs, so higher derivatives need nothing special.
#pragma once

#include "ops/linear/gradients.h"
#include "ops/mlp/gated.h"
#include "ops/mlp/gemm_pair.h"
#include "ops/mlp/hidden_backward.h"
#include "ops/norm/saved_input.h"

namespace warpgemm::ops {

// The layers that make the hidden values: one with the activation, and in a gated MLP a second on the same input.
struct Expansion {
  Call gate;
  std::optional<Call> up;
};

// What they give. Under `train_expansion` the hidden values have no history, and the pre-activations carry it.
struct Expanded {
  Tensor hidden, preactivation, up_preactivation;
  Tensor input;  // only if asked for: the gradient that reaches this is added to the input's inside its product
};

struct Expand : Function<Expand> {
  enum Input : std::uint8_t { kX, kGate, kGateBias, kUp, kUpBias, kLayers, kPassesInput, kHidden, kInputs };

  // Returns z; u, if gated; and x, if it is to be passed on.
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& gate,
                               const OptionalTensor& /*gate_bias*/, const OptionalTensor& /*up*/,
                               const OptionalTensor& /*up_bias*/, const Expansion& layers, bool passes_input,
                               Tensor* hidden) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Gated call{.gate = layers.gate, .up = layers.up.value_or(Call{}), .saves = true};
    variable_list outputs(layers.up ? 2 : 1);
    if (layers.up) {
      std::tie(*hidden, outputs[0], outputs[1]) = dispatch<Gated>(call);
      ProductGradients::save(call.up, *context, "up");
    } else {
      std::tie(*hidden, outputs[0]) = dispatch<GemmSaving>(call.gate);
    }
    if (passes_input) outputs.push_back(x);

    const Tensor& up = call.up.b;
    const bool trains_weight = gate.requires_grad() || (up.defined() && up.requires_grad());
    const SavedInput input = SavedInput::of(x, trains_weight, *context);
    context->save_for_backward(
        {input.x, x.requires_grad() ? gate : Tensor(), x.requires_grad() ? up : Tensor(), input.weight});
    context->set_materialize_grads(false);
    save_presence(call.tensors(), *context);
    ProductGradients::save(call.gate, *context);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list grad_outputs) {
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    const variable_list saved = context->get_saved_variables();
    const bool is_gated = context->saved_data.count("up") != 0;
    const ProductGradients gate(*context);
    const ProductGradients up(*context, is_gated ? "up" : "product");

    variable_list gradients(kInputs);
    const Tensor passed = grad_outputs.size() > (is_gated ? 2U : 1U) ? grad_outputs.back() : Tensor();
    if (is_gated && grad_outputs[0].defined() != grad_outputs[1].defined()) {  // in a double backward
      const int present = grad_outputs[0].defined() ? 0 : 1;
      grad_outputs[1 - present] = grad_outputs[present].new_zeros_symint(grad_outputs[present].sym_sizes());
    }
    if (!grad_outputs[0].defined()) {
      gradients[kX] = passed;
      return gradients;
    }
    if (wanted(kX)) {
      Call call = gate.call_for_a(grad_outputs[0], saved[1]);
      call.residual = passed;
      gradients[kX] =
          is_gated ? dispatch<GemmPair>(GemmPair{.first = call, .second = up.call_for_a(grad_outputs[1], saved[2])})
                   : dispatch<Gemm>(call);
    }
    const Tensor x = SavedInput{.x = saved[0], .weight = saved[3]}.restored(*context);
    std::tie(gradients[kGate], gradients[kGateBias]) =
        gate.of_b_and_bias(grad_outputs[0], x, wanted(kGate), wanted(kGateBias));
    if (is_gated) {
      std::tie(gradients[kUp], gradients[kUpBias]) = up.of_b_and_bias(grad_outputs[1], x, wanted(kUp), wanted(kUpBias));
    }
    return gradients;
  }
};

struct Contract : Function<Contract> {
  enum Input : std::uint8_t { kZ, kU, kDown, kDownBias, kResidual, kGate, kCall, kDefers, kInputs };

  // Without a down layer, `down` holds only the hidden values.
  static Tensor forward(AutogradContext* context, const Tensor& z, const OptionalTensor& u,
                        const OptionalTensor& weight, const OptionalTensor& /*bias*/,
                        const OptionalTensor& /*residual*/, const Call& gate, const Call& down, bool defers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensor up = u.value_or(Tensor());
    context->save_for_backward({z, up, down.b});
    context->set_materialize_grads(false);
    save_presence(std::array{&z, &up, &down.b, &down.bias, &down.residual}, *context);
    ProductGradients::save(gate, *context, "gate");
    if (!weight) return down.a;
    ProductGradients::save(down, *context);
    return defers ? placeholder_for(down) : dispatch<Gemm>(down);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    const variable_list saved = context->get_saved_variables();
    const ProductGradients gate(*context, "gate");
    const Tensor& weight = saved[2];

    variable_list gradients(kInputs);
    if (!grad_outputs[0].defined()) return gradients;
    if (wanted(kResidual)) gradients[kResidual] = grad_outputs[0];
    Tensor gradient = grad_outputs[0];
    if (gradient.scalar_type() != gate.dtype()) {  // an fp32 residual has promoted the output
      const EpilogueBackward rounding{.grad_output = gradient, .dtype = gate.dtype(), .wants_gradient = true};
      gradient = std::get<0>(dispatch<EpilogueBackward>(rounding));
    }

    const auto [of_z, of_u, hidden] =
        dispatch<HiddenBackward>(HiddenBackward{.grad_output = gradient,
                                                .b = weight.defined() ? weight.mT() : Tensor(),
                                                .preactivation = saved[0],
                                                .up_preactivation = saved[1],
                                                .activation = gate.activation(),
                                                .wants_hidden = wanted(kDown),
                                                .request = gate.request()});
    gradients[kZ] = of_z;
    if (saved[1].defined()) gradients[kU] = of_u;
    if (weight.defined()) {
      std::tie(gradients[kDown], gradients[kDownBias]) =
          ProductGradients(*context).of_b_and_bias(gradient, hidden, wanted(kDown), wanted(kDownBias));
    }
    return gradients;
  }
};

inline Expanded train_expansion(const Expansion& layers, bool passes_input) {
  const Call& gate = layers.gate;
  const Call up = layers.up.value_or(Call{});
  Expanded expanded;
  const variable_list outputs = Expand::apply(gate.a, gate.b, if_defined(gate.bias), if_defined(up.b),
                                              if_defined(up.bias), layers, passes_input, &expanded.hidden);
  expanded.preactivation = outputs[0];
  if (layers.up) expanded.up_preactivation = outputs[1];
  if (passes_input) expanded.input = outputs.back();
  return expanded;
}

// The hidden values, or the layer `down` on them, with a history that leads to the pre-activations.
inline Tensor train_contraction(const Expansion& layers, const Expanded& expanded, const std::optional<Call>& down) {
  const Call call = down.value_or(Call{.a = expanded.hidden});
  const Tensor& residual = expanded.input.defined() ? expanded.input : call.residual;
  const bool defers = down && has_saved_tensor_hooks();
  const Tensor output =
      Contract::apply(expanded.preactivation, if_defined(expanded.up_preactivation), if_defined(call.b),
                      if_defined(call.bias), if_defined(residual), layers.gate, call, defers);
  return defers ? FillPlaceholder::apply(output, [&] { return dispatch<Gemm>(call); }) : output;
}

// A decomposed program holds this op, and may run with grad.
inline TensorTriple Gated::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  const Expansion layers{.gate = gate, .up = up};
  const Expanded expanded = train_expansion(layers, /*passes_input=*/false);
  const auto saved = [&](const Tensor& values) { return saves ? values : values.new_empty({0}); };
  return {train_contraction(layers, expanded, std::nullopt), saved(expanded.preactivation),
          saved(expanded.up_preactivation)};
}

}  // namespace warpgemm::ops
