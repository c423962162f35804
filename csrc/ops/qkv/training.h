// In training, attention's input layers are two autograd nodes, as an MLP is:
//
//   x --[ Project ]--> q, k, v --[ Rotate ]--> the rotated q and k
//
// Project's kernel also makes the rotated values, and hands them to Rotate outside the graph. The values between the
// two nodes are stored only if a norm needs them for its backward pass.
#pragma once

#include "ops/linear/gradients.h"
#include "ops/norm/saved_input.h"
#include "ops/qkv/qkv.h"

namespace warpgemm::ops {

// Batched gradients have no rule for `flatten`.
inline Tensor joined_heads(const Tensor& heads) {
  c10::SymDimVector sizes(heads.sym_sizes().slice(0, heads.dim() - 1));
  sizes.back() *= heads.sym_size(-1);
  return heads.reshape_symint(sizes);
}

struct Project : Function<Project> {
  enum Input : std::uint8_t { kX, kWeights, kBiases = kWeights + 3, kCall = kBiases + 3, kRotated, kInputs };
  static constexpr std::array kKeys = {"q", "k", "v"};

  // Returns q and k, or placeholders for them, and v.
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& q_weight,
                               const Tensor& k_weight, const Tensor& v_weight, const OptionalTensor& /*q_bias*/,
                               const OptionalTensor& /*k_bias*/, const OptionalTensor& /*v_bias*/, const Qkv& call,
                               TensorPair* rotated) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [q, k, v, saved_q, saved_k] = dispatch<Qkv>(call);
    *rotated = {q, k};
    const bool trains_weight = q_weight.requires_grad() || k_weight.requires_grad() || v_weight.requires_grad();
    const auto for_x = [&](const Tensor& weight) { return x.requires_grad() ? weight : Tensor(); };
    const SavedInput input = SavedInput::of(x, trains_weight, *context);
    context->save_for_backward({input.x, for_x(q_weight), for_x(k_weight), for_x(v_weight), input.weight});
    context->set_materialize_grads(false);
    save_presence(call.tensors(), *context);
    for (std::size_t i = 0; i < kKeys.size(); ++i) ProductGradients::save(call.layers.at(i), *context, kKeys.at(i));
    context->saved_data["has_heads"] = call.head_dim > 0;
    if (call.saves) return {saved_q, saved_k, v};
    if (call.rotation.is_identity()) return {q, k, v};
    return {q.new_empty({}).expand_symint(q.sym_sizes()), k.new_empty({}).expand_symint(k.sym_sizes()), v};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const variable_list saved = context->get_saved_variables();
    variable_list gradients(kInputs);
    const Tensor x = SavedInput{.x = saved.front(), .weight = saved.back()}.restored(*context);
    GemmTerms of_x;
    std::size_t terms = 0;
    for (unsigned i = 0; i < kKeys.size(); ++i) {
      if (!grad_outputs[i].defined()) continue;
      const ProductGradients layer(*context, kKeys.at(i));
      const Tensor gradient =
          context->saved_data["has_heads"].toBool() ? joined_heads(grad_outputs[i]) : grad_outputs[i];
      if (is_wanted(*context, kX)) {
        (terms == 0 ? of_x.first : of_x.rest.at(terms - 1)) = layer.call_for_a(gradient, saved[kWeights + i]);
        ++terms;
      }
      std::tie(gradients[kWeights + i], gradients[kBiases + i]) =
          layer.of_b_and_bias(gradient, x, is_wanted(*context, kWeights + i), is_wanted(*context, kBiases + i));
    }
    if (terms > 0) gradients[kX] = std::get<0>(dispatch<GemmTerms>(of_x));
    return gradients;
  }
};

// An adapter's gradients are its caller's to compute; here they would come from the reference.
inline Qkv::Results Qkv::autograd() const {
  if (!any_needs_gradient(tensors()) || any_has_tangent(tensors()) || learns_angles(rotation) || adapter.a.defined())
    return differentiate_reference(*this);
  Qkv call = *this;
  call.saves = saves || rotation.has_norms();
  const auto& [q, k, v] = layers;
  TensorPair rotated;
  const variable_list projected =
      Project::apply(q.a, q.b, k.b, v.b, if_defined(q.bias), if_defined(k.bias), if_defined(v.bias), call, &rotated);
  const auto saved = [&](const Tensor& values) { return saves ? values : values.new_empty({0}); };
  const auto [rotated_q, rotated_k] =
      rotation.is_identity() && !saves
          ? TensorPair(projected[0], projected[1])
          : record(RotateHeads{.inputs = {projected[0], projected[1]}, .rotation = rotation}, &rotated);
  // A node marks all its results as needing gradients. Those of a frozen layer do not.
  const auto unless_frozen = [&](const Tensor& result, const Call& layer, const Tensor& norm_weight) {
    return any_needs_gradient(std::array{&layer.a, &layer.b, &layer.bias, &norm_weight}) ? result : result.detach();
  };
  return {unless_frozen(rotated_q, q, rotation.norm_weights[0]), unless_frozen(rotated_k, k, rotation.norm_weights[1]),
          unless_frozen(projected[2], v, {}), saved(projected[0]), saved(projected[1])};
}

}  // namespace warpgemm::ops
