// The op `_gated`: activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias).
#pragma once

#include "ops/linear/gemm_terms.h"
#include "warpgemm/epilogue/gated.h"

namespace warpgemm::ops {

// With `saves`, it also returns each layer's pre-activation; otherwise those two results are empty.
struct Gated {
  static constexpr const char* kSchema =
      "_gated(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, int activation, "
      "bool saves, int arch, bool batch_invariant=False) -> (Tensor, Tensor, Tensor)";
  static constexpr std::array kProducts = {ProductArguments{.a = "x", .b = "gate_weight", .bias = "gate_bias"},
                                           ProductArguments{.a = "x", .b = "up_weight", .bias = "up_bias"}};

  Call gate, up;  // each a, b and bias; the gate has the activation
  bool saves = false;

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const { return {&gate.a, &gate.b, &gate.bias, &up.b, &up.bias}; }

  static Gated decode(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                      const OptionalTensor& gate_bias, const OptionalTensor& up_bias, std::int64_t activation,
                      bool saves, std::int64_t arch, bool batch_invariant) {
    const plan::Request request = decode_request(-1, arch, batch_invariant);
    Gated call{.gate = checked_layer({.a = x,
                                      .b = gate_weight,
                                      .bias = gate_bias.value_or(Tensor()),
                                      .activation = decode_activation(activation),
                                      .request = request},
                                     {.op = "_gated", .a = "x", .b = "gate_weight", .bias = "gate_bias"}),
               .up = checked_layer({.a = x, .b = up_weight, .bias = up_bias.value_or(Tensor()), .request = request},
                                   {.op = "_gated", .a = "x", .b = "up_weight", .bias = "up_bias"}),
               .saves = saves};
    check_alike(up_weight, "up_weight", gate_weight, "_gated");
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(gate.a, gate.b, up.b, if_defined(gate.bias), if_defined(up.bias), code_of(gate.activation), saves,
                      code_of(gate.request.arch), gate.request.batch_invariant);
  }

  [[nodiscard]] TensorTriple meta() const {
    const auto result = [&](bool is_wanted) {
      return empty_result(gate.a, gate.output_sizes(), gate.out_dtype, is_wanted);
    };
    return {result(true), result(saves), result(saves)};
  }

  [[nodiscard]] TensorTriple reference() const {
    using reference::evaluate, reference::fused_dtype, reference::rounded;
    const auto [activated, gates] = evaluate(gate, fused_dtype(gate.a));
    const Tensor ups = std::get<0>(evaluate(up, fused_dtype(gate.a)));
    const auto saved = [&](const Tensor& values) {
      return saves ? rounded(values, gate.out_dtype) : values.new_empty({0}, gate.out_dtype);
    };
    return {rounded(activated * ups, gate.out_dtype), saved(gates), saved(ups)};
  }

  // `product` is the gate's. It gives nothing if that is left to ATen, or if no kernel has it with the gated epilogue.
  [[nodiscard]] std::optional<TensorTriple> in_one_launch(Product& product) const {
    Call second = up;
    second.a = product.call.a;
    const at::ScalarType dtype = gate.out_dtype;
    epilogue::Gated epilogue{.activation = gate.activation};
    TensorTriple results(product.allocate(epilogue.output, dtype), product.allocate(epilogue.saved_gate, dtype, saves),
                         product.allocate(epilogue.saved_up, dtype, saves));

    epilogue.gate_bias = row_view(product.call.bias);
    epilogue.up_bias = row_view(second.bias);
    product.problem.b2 = problem_of(second, product.folding).b;
    return product.launch(epilogue, /*has_alternative=*/true) ? std::optional(results) : std::nullopt;
  }

  [[nodiscard]] TensorTriple cuda() const {
    Product product(gate);
    if (std::optional<TensorTriple> results = in_one_launch(product)) return *std::move(results);
    return product.gpu.has_code() ? in_a_pass(product, {}, {}) : reference();
  }

  // After two plain products, to which `gate_term` and `up_term` may add. As in eager PyTorch, ATen's are rounded, and
  // are then the pre-activations to save. Ours stay in the accumulator's dtype.
  [[nodiscard]] TensorTriple in_a_pass(const Product& product, const Call& gate_term, const Call& up_term) const {
    const at::ScalarType dtype = gate.out_dtype;
    const at::ScalarType stored =
        product.is_left_to_aten(epilogue::Gated()) ? dtype : reference::accumulator_dtype(dtype);
    const auto multiply = [&](Call layer, const Call& term) {
      layer.a = product.call.a;
      layer.activation = Activation::None;
      layer.out_dtype = stored;
      return term.a.defined() ? std::get<0>(GemmTerms{.first = layer, .rest = {term}}.cuda()) : Gemm{layer}.cuda();
    };
    const Tensor gates = multiply(product.call, gate_term), ups = multiply(up, up_term);
    const bool rounds = saves && stored != dtype;
    const auto result = [&](bool is_wanted) { return product.gpu.allocate(gates.sizes(), dtype, is_wanted); };
    auto [output, saved_gate, saved_up] = TensorTriple(result(true), result(rounds), result(rounds));
    product.gpu.launch_pass(
        pass::StoredAccumulator{.extent = extent_of(output), .first = matrix_of(gates), .second = matrix_of(ups)},
        epilogue::Gated{.saved_gate = rounds ? matrix_of(saved_gate) : Matrix(),
                        .saved_up = rounds ? matrix_of(saved_up) : Matrix(),
                        .output = matrix_of(output),
                        .activation = gate.activation},
        data_type(dtype));
    return saves && !rounds ? TensorTriple(output, gates, ups) : TensorTriple(output, saved_gate, saved_up);
  }

  [[nodiscard]] TensorTriple autograd() const;  // in training.h
};

}  // namespace warpgemm::ops
