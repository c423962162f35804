// The op `_hidden_backward`: the backward pass through a hidden layer, activation(preactivation) * up_preactivation.
#pragma once

#include "ops/linear/gemm_terms.h"
#include "warpgemm/epilogue/activation_backward.h"

namespace warpgemm::ops {

// The hidden layer's gradient is grad_output @ b.mT, or without b, grad_output itself. The op returns the gradients of
// both pre-activations, and the hidden layer recomputed. A result that does not exist or is not wanted is empty.
struct HiddenBackward {
  static constexpr const char* kSchema =
      "_hidden_backward(Tensor incoming, Tensor? b, Tensor preactivation, Tensor? up_preactivation, int activation, "
      "bool wants_hidden, int arch, bool batch_invariant=False) -> (Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = {ProductArguments{.a = "incoming", .b = "b"}};

  Tensor grad_output, b;
  Tensor preactivation, up_preactivation;  // the second is absent without a gate
  Activation activation = Activation::None;
  bool wants_hidden = false;
  plan::Request request;

  [[nodiscard]] Call product() const {
    return {.a = grad_output, .b = b, .out_dtype = grad_output.scalar_type(), .request = request};
  }
  [[nodiscard]] std::array<const Tensor*, 4> tensors() const {
    return {&grad_output, &b, &preactivation, &up_preactivation};
  }

  static HiddenBackward decode(const Tensor& grad_output, const OptionalTensor& b, const Tensor& preactivation,
                               const OptionalTensor& up_preactivation, std::int64_t activation, bool wants_hidden,
                               std::int64_t arch, bool batch_invariant) {
    const std::string_view op = "_hidden_backward";
    HiddenBackward call{.grad_output = grad_output,
                        .b = b.value_or(Tensor()),
                        .preactivation = preactivation,
                        .up_preactivation = up_preactivation.value_or(Tensor()),
                        .activation = decode_activation(activation),
                        .wants_hidden = wants_hidden,
                        .request = decode_request(-1, arch, batch_invariant)};
    check_is_real_float(grad_output, "incoming", op);
    check_not_scalar(grad_output, "incoming", op);
    const c10::SymDimVector sizes = call.b.defined()
                                        ? checked_layer(call.product(), {.op = op, .a = "incoming"}).output_sizes()
                                        : c10::SymDimVector(grad_output.sym_sizes());
    check_alike(preactivation, "preactivation", sizes, grad_output.scalar_type(), grad_output.device(), op);
    if (call.up_preactivation.defined()) check_alike(call.up_preactivation, "up_preactivation", preactivation, op);
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(grad_output, if_defined(b), preactivation, if_defined(up_preactivation), code_of(activation),
                      wants_hidden, code_of(request.arch), request.batch_invariant);
  }

  [[nodiscard]] TensorTriple meta() const {
    const auto result = [&](bool is_wanted) {
      return empty_result(preactivation, preactivation.sym_sizes(), preactivation.scalar_type(), is_wanted);
    };
    return {result(true), result(up_preactivation.defined()), result(wants_hidden)};
  }

  [[nodiscard]] TensorTriple reference() const {
    using namespace reference;
    const NoAutocast no_autocast;
    const at::ScalarType dtype = grad_output.scalar_type();
    const Tensor gradient = (b.defined() ? std::get<0>(evaluate(product(), fused_dtype(grad_output))) : grad_output)
                                .to(accumulator_dtype(dtype));
    const Tensor gate = preactivation.to(accumulator_dtype(dtype));
    const Tensor& up = up_preactivation;

    const Tensor activated = reference::activate(gate, activation, request.batch_invariant);
    const Tensor of_gate =
        activate_backward(gate, activation, up.defined() ? gradient * up : gradient, request.batch_invariant);
    const auto absent = [&] { return gate.new_empty({0}, dtype); };
    return {fresh_copy(of_gate, dtype), up.defined() ? rounded(gradient * activated, dtype) : absent(),
            wants_hidden ? fresh_copy(up.defined() ? activated * up : activated, dtype) : absent()};
  }

  [[nodiscard]] TensorTriple cuda() const { return up_preactivation.defined() ? launch<true>() : launch<false>(); }

  // `term` is an optional product to add to the hidden layer's gradient.
  template <bool IsGated>
  [[nodiscard]] TensorTriple launch(Call term = {}) const {
    const Gpu gpu(grad_output);
    if (!gpu.has_code()) return reference();
    const Extent extent = extent_of(preactivation);
    const auto result = [&](bool is_wanted) {
      return gpu.allocate(preactivation.sizes(), grad_output.scalar_type(), is_wanted);
    };
    auto [of_gate, of_up, hidden] = TensorTriple(result(true), result(IsGated), result(wants_hidden));
    HiddenBackward folded = *this;
    const auto epilogue_for = [&](const Folding& folding) {
      return epilogue::ActivationBackward<IsGated>{.gate = folding.view(folded.preactivation),
                                                   .up = folding.view(folded.up_preactivation),
                                                   .grad_gate = folding.view(of_gate),
                                                   .grad_up = IsGated ? folding.view(of_up) : Matrix(),
                                                   .hidden = wants_hidden ? folding.view(hidden) : Matrix(),
                                                   .activation = activation};
    };

    // Where TMA could not move the operands, a plain product and a pass are faster than a fused kernel.
    if (b.defined()) {
      Product fused(product());
      if (term.a.defined() && term.a.size(-1) > 0) fused.problem.terms[0] = term_of(term, fused.folding);
      const auto epilogue = epilogue_for(fused.folding);
      if (can_use_tma(epilogue, fused.problem.output_extent(), fused.results) &&
          fused.launch(epilogue, /*has_alternative=*/true))
        return {of_gate, of_up, hidden};
      folded.grad_output = std::get<0>(GemmTerms{.first = fused.call, .rest = {term}}.cuda());
    }
    const Folding rows = rows_of(of_gate);
    gpu.launch_pass(pass::StoredAccumulator{.extent = extent, .first = rows.view(folded.grad_output)},
                    epilogue_for(rows), data_type(of_gate.scalar_type()));
    return {of_gate, of_up, hidden};
  }
};

}  // namespace warpgemm::ops
