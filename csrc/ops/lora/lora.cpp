// The ops `_gated_adapted` and `_hidden_backward_adapted`: an MLP's hidden layer with low-rank adapters.
//
// With narrow = x @ A.T, an adapted layer is [x narrow] @ [W B].T: one more segment of K. That concatenation is the
// reference.
#include "ops/linear/gemm_terms.h"
#include "ops/mlp/gated.h"
#include "ops/mlp/hidden_backward.h"

namespace warpgemm::ops {

namespace {

Call joined(Call layer, const Call& term) {
  layer.a = at::cat({layer.a, term.a}, -1);
  layer.b = at::cat({layer.b, term.b}, -1);
  return layer;
}

// `_gated`, with narrow @ gate_widening.T added to the gate, and narrow @ up_widening.T to the up projection.
struct GatedAdapted {
  static constexpr const char* kSchema =
      "_gated_adapted(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, "
      "Tensor narrow, Tensor gate_widening, Tensor up_widening, int activation, bool saves, int arch=-1, "
      "bool batch_invariant=False) -> (Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = {Gated::kProducts[0], Gated::kProducts[1],
                                           ProductArguments{.a = "narrow", .b = "gate_widening"},
                                           ProductArguments{.a = "narrow", .b = "up_widening"}};

  Gated base;
  Call of_gate, of_up;

  [[nodiscard]] std::array<const Tensor*, 8> tensors() const {
    const auto [x, gate, gate_bias, up, up_bias] = base.tensors();
    return {x, gate, gate_bias, up, up_bias, &of_gate.a, &of_gate.b, &of_up.b};
  }

  static GatedAdapted decode(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                             const OptionalTensor& gate_bias, const OptionalTensor& up_bias, const Tensor& narrow,
                             const Tensor& gate_widening, const Tensor& up_widening, std::int64_t activation,
                             bool saves, std::int64_t arch, bool batch_invariant) {
    const std::string_view op = "_gated_adapted";
    const Gated base =
        Gated::decode(x, gate_weight, up_weight, gate_bias, up_bias, activation, saves, arch, batch_invariant);
    return {.base = base,
            .of_gate = checked_term(base.gate, narrow, gate_widening, {.op = op, .a = "narrow", .b = "gate_widening"}),
            .of_up = checked_term(base.up, narrow, up_widening, {.op = op, .a = "narrow", .b = "up_widening"})};
  }

  [[nodiscard]] auto encode() const {
    const auto [x, gate, up, gate_bias, up_bias, activation, saves, arch, batch_invariant] = base.encode();
    return std::tuple(x, gate, up, gate_bias, up_bias, of_gate.a, of_gate.b, of_up.b, activation, saves, arch,
                      batch_invariant);
  }

  [[nodiscard]] Gated concatenated() const {
    return {.gate = joined(base.gate, of_gate), .up = joined(base.up, of_up), .saves = base.saves};
  }

  [[nodiscard]] TensorTriple meta() const { return base.meta(); }
  [[nodiscard]] TensorTriple reference() const { return concatenated().reference(); }

  [[nodiscard]] TensorTriple cuda() const {
    Product product(base.gate);
    std::array terms{of_gate, of_up};
    if (of_gate.a.size(-1) > 0) {
      product.problem.terms[0] = term_of(terms[0], product.folding);
      terms[1].a = terms[0].a;
      product.problem.terms[0].b2 = term_of(terms[1], product.folding).b;
    }
    if (std::optional<TensorTriple> results = base.in_one_launch(product)) return *std::move(results);
    return product.is_left_to_aten(epilogue::Gated()) && product.gpu.has_code()
               ? base.in_a_pass(product, of_gate, of_up)
               : concatenated().cuda();
  }
};

// `_hidden_backward`, where the hidden layer's gradient is incoming @ b.T + narrow @ widening.T.
struct HiddenBackwardAdapted {
  static constexpr const char* kSchema =
      "_hidden_backward_adapted(Tensor incoming, Tensor b, Tensor narrow, Tensor widening, Tensor preactivation, "
      "Tensor? up_preactivation, int activation, int arch=-1, bool batch_invariant=False) -> (Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = {HiddenBackward::kProducts[0],
                                           ProductArguments{.a = "narrow", .b = "widening"}};

  HiddenBackward base;
  Call adapter;

  [[nodiscard]] std::array<const Tensor*, 6> tensors() const {
    return {&base.grad_output, &base.b, &base.preactivation, &base.up_preactivation, &adapter.a, &adapter.b};
  }

  static HiddenBackwardAdapted decode(const Tensor& grad_output, const Tensor& b, const Tensor& narrow,
                                      const Tensor& widening, const Tensor& preactivation,
                                      const OptionalTensor& up_preactivation, std::int64_t activation,
                                      std::int64_t arch, bool batch_invariant) {
    const HiddenBackward base = HiddenBackward::decode(grad_output, b, preactivation, up_preactivation, activation,
                                                       /*wants_hidden=*/true, arch, batch_invariant);
    const Names names{.op = "_hidden_backward_adapted", .a = "narrow", .b = "widening"};
    return {.base = base, .adapter = checked_term(base.product(), narrow, widening, names)};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(base.grad_output, base.b, adapter.a, adapter.b, base.preactivation,
                      if_defined(base.up_preactivation), code_of(base.activation), code_of(base.request.arch),
                      base.request.batch_invariant);
  }

  [[nodiscard]] TensorTriple meta() const { return base.meta(); }

  [[nodiscard]] TensorTriple reference() const {
    HiddenBackward concatenated = base;
    const Call product = joined(base.product(), adapter);
    concatenated.grad_output = product.a;
    concatenated.b = product.b;
    return concatenated.reference();
  }

  [[nodiscard]] TensorTriple cuda() const {
    if (!Gpu(base.grad_output).has_code()) return reference();
    return base.up_preactivation.defined() ? base.launch<true>(adapter) : base.launch<false>(adapter);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<GatedAdapted>(library);
  define_private<HiddenBackwardAdapted>(library);
}

}  // namespace warpgemm::ops
