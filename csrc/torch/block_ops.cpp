// `gated_linear`, `mlp` and `gated_mlp`: each layer is checked as `linear` checks it, and the block runs fused.
#include "autograd.h"
#include "block_autograd.h"
#include "block_calls.h"
#include "modes.h"
#include "public_ops.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

// A block's layers, as they were given.
struct Block {
  Layer gate;
  std::optional<Layer> up, down;
  Epilogue of_gate, of_rest;  // the activation is the gate's, and the residual the down layer's

  [[nodiscard]] Epilogue plain() const { return {.request = of_rest.request}; }
};

// F.linear also takes sparse, nested and complex tensors, a vector for a weight, and a bias with rows.
bool can_fuse(const Tensor& x, const Block& block) {
  const auto is_ordinary = [](const std::optional<Layer>& layer) {
    return !layer || (is_dense(layer->weight) && layer->weight.dim() == 2 && (!layer->bias || layer->bias->dim() <= 1));
  };
  return is_dense(x) && !x.is_complex() && is_ordinary(block.gate) && is_ordinary(block.up) && is_ordinary(block.down);
}

Tensor layer_by_layer(const Tensor& x, const Block& block) {
  Tensor hidden = run_linear(x, block.gate, block.of_gate);
  if (block.up) hidden = hidden.mul(run_linear(x, *block.up, block.plain()));
  return block.down ? run_linear(hidden, *block.down, block.of_rest) : hidden;
}

// torch.func and forward-mode AD cannot follow a C++ Function; the private ops give them ATen's formulas. And a tracer
// that keeps the public op whole asks for its shapes from below autograd.
bool trains_expansion(const Expansion& layers, const Block& block) {
  const GatedCall first{.gate = layers.gate, .up = layers.up.value_or(Call{})};
  if (!any_needs_gradient(first.tensors()) || any_has_tangent(first.tensors()) || reference::is_under_torch_func() ||
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality)) {
    return false;
  }
  if (!block.down) return true;
  const Tensor bias = block.down->bias.value_or(Tensor());
  const Tensor residual = block.of_rest.residual.value_or(Tensor());
  return !any_has_tangent(std::array{&block.down->weight, &bias, &residual});
}

Tensor run(const Tensor& x, const Block& block) {
  const Names& names = block.gate.names;
  if (!x.is_complex()) check_is_real_float(x, names.a, names.op);
  if (block.up) {
    const c10::SymIntArrayRef own = block.up->weight.sym_sizes();
    const c10::SymIntArrayRef gate = block.gate.weight.sym_sizes();
    TORCH_CHECK_VALUE(sizes_agree(own, gate), "warpgemm.", names.op, ": up_weight has shape ", own,
                      ", but gate_weight has ", gate);
  }
  const bool is_linear = !block.up && block.of_gate.activation == Activation::None;
  if (is_linear || !can_fuse(x, block)) return layer_by_layer(x, block);

  Expansion layers{.gate = linear_call(x, block.gate, block.of_gate)};
  const Call& gate = layers.gate;
  if (block.up) {
    layers.up = linear_call(gate.a, *block.up, block.plain());
    layers.gate.a = layers.up->a;  // which is a copy, if only the up weight's gradient needs one
  }
  const auto down_call = [&](const Tensor& hidden) {
    return block.down ? std::optional(linear_call(hidden, *block.down, block.of_rest)) : std::nullopt;
  };

  if (trains_expansion(layers, block)) {
    const OptionalTensor& residual = block.of_rest.residual;
    const Expanded expanded = train_expansion(layers, residual && residual->is_same(gate.a) && x.requires_grad());
    return train_contraction(layers, expanded, down_call(expanded.hidden));
  }
  const Tensor hidden =
      layers.up ? std::get<0>(dispatch<kGated>(GatedCall{.gate = gate, .up = *layers.up})) : dispatch<kGemm>(gate);
  const std::optional<Call> down = down_call(hidden);
  return down ? dispatch<kGemm>(*down) : hidden;
}

// The arguments that every block has after its layers.
Tensor run(const Tensor& x, Block block, const OptionalTensor& residual, std::optional<std::string_view> activation,
           std::optional<std::int64_t> arch, bool batch_invariant) {
  const plan::Request request = request_under_modes(arch, batch_invariant);
  block.of_gate = {.activation = parse_activation(activation, block.gate.names.op), .request = request};
  block.of_rest = {.residual = residual, .request = request};
  return run(x, block);
}

constexpr std::string_view kHidden = "the hidden layer";

Layer layer(const Tensor& weight, const OptionalTensor& bias, std::string_view op, std::string_view input,
            std::string_view weight_name, std::string_view bias_name) {
  return {.weight = weight,
          .bias = bias,
          .names = {.op = op, .a = input, .b = weight_name, .c = bias_name, .bias = bias_name}};
}

Tensor gated_linear(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight,
                    const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                    std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
                    bool batch_invariant) {
  const std::string_view op = "gated_linear";
  return run(x,
             {.gate = layer(gate_weight, gate_bias, op, "x", "gate_weight", "gate_bias"),
              .up = layer(up_weight, up_bias, op, "x", "up_weight", "up_bias")},
             std::nullopt, activation, arch, batch_invariant);
}

Tensor mlp(const Tensor& x, const Tensor& w1, const Tensor& w2, const OptionalTensor& b1, const OptionalTensor& b2,
           const OptionalTensor& residual, std::optional<std::string_view> activation, std::optional<std::int64_t> arch,
           bool batch_invariant) {
  return run(x, {.gate = layer(w1, b1, "mlp", "x", "w1", "b1"), .down = layer(w2, b2, "mlp", kHidden, "w2", "b2")},
             residual, activation, arch, batch_invariant);
}

Tensor gated_mlp(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight, const Tensor& down_weight,
                 const OptionalTensor& gate_bias, const OptionalTensor& up_bias, const OptionalTensor& down_bias,
                 const OptionalTensor& residual, std::optional<std::string_view> activation,
                 std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = "gated_mlp";
  return run(x,
             {.gate = layer(gate_weight, gate_bias, op, "x", "gate_weight", "gate_bias"),
              .up = layer(up_weight, up_bias, op, "x", "up_weight", "up_bias"),
              .down = layer(down_weight, down_bias, op, kHidden, "down_weight", "down_bias")},
             residual, activation, arch, batch_invariant);
}

void register_block_ops(torch::Library& library) {
  library.impl("gated_linear", TORCH_FN(gated_linear));
  library.impl("mlp", TORCH_FN(mlp));
  library.impl("gated_mlp", TORCH_FN(gated_mlp));
}

}  // namespace

TORCH_LIBRARY_IMPL(warpgemm, CompositeImplicitAutograd, library) { register_block_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCPU, library) { register_block_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, AutocastCUDA, library) { register_block_ops(library); }
TORCH_LIBRARY_IMPL(warpgemm, FuncTorchDynamicLayerFrontMode, library) { register_block_ops(library); }

}  // namespace warpgemm::ops
