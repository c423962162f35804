// The public ops `gated_linear`, `mlp` and `gated_mlp`. Each layer is checked as `linear` checks it.
#include "ops/linear/layer.h"
#include "ops/mlp/training.h"

namespace warpgemm::ops {

namespace {

// An MLP's layers, as they were given.
struct Mlp {
  Layer gate;
  std::optional<Layer> up, down;
  LayerOptions of_gate, of_rest;  // the activation is the gate's, and the residual the down layer's

  [[nodiscard]] LayerOptions plain() const { return {.request = of_rest.request}; }
};

// F.linear also takes sparse, nested and complex tensors, a vector for a weight, and a bias with rows.
bool can_fuse(const Tensor& x, const Mlp& mlp) {
  const auto is_ordinary = [](const std::optional<Layer>& layer) {
    return !layer || (is_dense(layer->weight) && layer->weight.dim() == 2 && (!layer->bias || layer->bias->dim() <= 1));
  };
  return is_dense(x) && !x.is_complex() && is_ordinary(mlp.gate) && is_ordinary(mlp.up) && is_ordinary(mlp.down);
}

Tensor layer_by_layer(const Tensor& x, const Mlp& mlp) {
  Tensor hidden = run_linear(x, mlp.gate, mlp.of_gate);
  if (mlp.up) hidden = hidden.mul(run_linear(x, *mlp.up, mlp.plain()));
  return mlp.down ? run_linear(hidden, *mlp.down, mlp.of_rest) : hidden;
}

bool trains_expansion(const Expansion& layers, const Mlp& mlp) {
  const Gated first{.gate = layers.gate, .up = layers.up.value_or(Call{})};
  if (!can_record_function(first.tensors())) return false;
  if (!mlp.down) return true;
  const Tensor bias = mlp.down->bias.value_or(Tensor());
  const Tensor residual = mlp.of_rest.residual.value_or(Tensor());
  return !any_has_tangent(std::array{&mlp.down->weight, &bias, &residual});
}

Tensor run_mlp(const Tensor& x, const Mlp& mlp) {
  const Names& names = mlp.gate.names;
  if (!x.is_complex()) check_is_real_float(x, names.a, names.op);
  if (mlp.up) {
    const c10::SymIntArrayRef own = mlp.up->weight.sym_sizes();
    const c10::SymIntArrayRef gate = mlp.gate.weight.sym_sizes();
    TORCH_CHECK_VALUE(sizes_agree(own, gate), "warpgemm.", names.op, ": up_weight has shape ", own,
                      ", but gate_weight has ", gate);
  }
  const bool is_linear = !mlp.up && mlp.of_gate.activation == Activation::None;
  if (is_linear || !can_fuse(x, mlp)) return layer_by_layer(x, mlp);

  Expansion layers{.gate = linear_call(x, mlp.gate, mlp.of_gate)};
  const Call& gate = layers.gate;
  if (mlp.up) {
    layers.up = linear_call(gate.a, *mlp.up, mlp.plain());
    layers.gate.a = layers.up->a;  // which is a copy, if only the up weight's gradient needs one
  }
  const auto down_call = [&](const Tensor& hidden) {
    return mlp.down ? std::optional(linear_call(hidden, *mlp.down, mlp.of_rest)) : std::nullopt;
  };

  if (trains_expansion(layers, mlp)) {
    const OptionalTensor& residual = mlp.of_rest.residual;
    const Expanded expanded = train_expansion(layers, residual && residual->is_same(gate.a) && x.requires_grad());
    return train_contraction(layers, expanded, down_call(expanded.hidden));
  }
  const Tensor hidden =
      layers.up ? std::get<0>(dispatch<Gated>(Gated{.gate = gate, .up = *layers.up})) : dispatch<Gemm>(gate);
  const std::optional<Call> down = down_call(hidden);
  return down ? dispatch<Gemm>(*down) : hidden;
}

// The arguments that every MLP has after its layers.
Tensor run_mlp(const Tensor& x, Mlp mlp, const OptionalTensor& residual, std::optional<std::string_view> activation,
               std::optional<std::int64_t> arch, bool batch_invariant) {
  const plan::Request request = request_under_modes(arch, batch_invariant);
  mlp.of_gate = {.activation = parse_activation(activation, mlp.gate.names.op), .request = request};
  mlp.of_rest = {.residual = residual, .request = request};
  return run_mlp(x, mlp);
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
  return run_mlp(x,
                 {.gate = layer(gate_weight, gate_bias, op, "x", "gate_weight", "gate_bias"),
                  .up = layer(up_weight, up_bias, op, "x", "up_weight", "up_bias")},
                 std::nullopt, activation, arch, batch_invariant);
}

Tensor plain_mlp(const Tensor& x, const Tensor& w1, const Tensor& w2, const OptionalTensor& b1,
                 const OptionalTensor& b2, const OptionalTensor& residual, std::optional<std::string_view> activation,
                 std::optional<std::int64_t> arch, bool batch_invariant) {
  return run_mlp(x, {.gate = layer(w1, b1, "mlp", "x", "w1", "b1"), .down = layer(w2, b2, "mlp", kHidden, "w2", "b2")},
                 residual, activation, arch, batch_invariant);
}

Tensor gated_mlp(const Tensor& x, const Tensor& gate_weight, const Tensor& up_weight, const Tensor& down_weight,
                 const OptionalTensor& gate_bias, const OptionalTensor& up_bias, const OptionalTensor& down_bias,
                 const OptionalTensor& residual, std::optional<std::string_view> activation,
                 std::optional<std::int64_t> arch, bool batch_invariant) {
  const std::string_view op = "gated_mlp";
  return run_mlp(x,
                 {.gate = layer(gate_weight, gate_bias, op, "x", "gate_weight", "gate_bias"),
                  .up = layer(up_weight, up_bias, op, "x", "up_weight", "up_bias"),
                  .down = layer(down_weight, down_bias, op, kHidden, "down_weight", "down_bias")},
                 residual, activation, arch, batch_invariant);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<Gated>(library);
  define_private<GemmPair>(library);
  define_private<HiddenBackward>(library);
  define_public<gated_linear>(library,
                              "gated_linear(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias=None, "
                              "Tensor? up_bias=None, *, str? activation='silu', int? arch=None, "
                              "bool batch_invariant=False) -> Tensor");
  define_public<plain_mlp>(
      library,
      "mlp(Tensor x, Tensor w1, Tensor w2, Tensor? b1=None, Tensor? b2=None, Tensor? residual=None, "
      "*, str? activation='gelu', int? arch=None, bool batch_invariant=False) -> Tensor");
  define_public<gated_mlp>(
      library,
      "gated_mlp(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor down_weight, "
      "Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, Tensor? residual=None, "
      "*, str? activation='silu', int? arch=None, bool batch_invariant=False) -> Tensor");
}

}  // namespace warpgemm::ops
