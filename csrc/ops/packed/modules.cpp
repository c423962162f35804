// The ops that sparse and quantized modules call, alone or fused into a block. They take a module's own tensors.
#include "ops/packed/layer.h"
#include "ops/packed/permute.h"
#include "ops/packed/stack.h"

namespace warpgemm::ops {

namespace {

// `x` in 8 bits, if the kernel that made it has given those too, and autocast has not changed it since.
TensorPair given_input(const Tensor& x, const PackedGemm& layer, const OptionalTensor& values,
                       const OptionalTensor& scales) {
  return values && scales && x.dtype() == layer.call.a.dtype() ? TensorPair(*values, *scales) : TensorPair();
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value
Tensor packed_linear(const Tensor& x, const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                     const OptionalTensor& residual, c10::SymInt in_features, std::int64_t scheme, std::int64_t group,
                     std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                     std::optional<std::int64_t> arch, bool batch_invariant, const OptionalTensor& x_values,
                     const OptionalTensor& x_scales) {
  const std::string_view op = scheme == code_of(Scheme::Sparse) ? "sparse_linear" : "linear";
  const PackedGemm layer = packed_call(x, PackedWeight::of_module(values, metadata, scheme, group), in_features, bias,
                                       {.residual = residual,
                                        .activation = parse_activation(activation, op),
                                        .out_dtype = out_dtype,
                                        .request = request_under_modes(arch, batch_invariant)});
  return run_packed(layer, given_input(x, layer, x_values, x_scales));
}

// Layers of one scheme on one input, which is quantized at most once. With `may_be_views`, the results may be the
// columns of one tensor.
std::vector<Tensor> packed_linears(const Tensor& x, at::TensorList values, at::TensorList metadata,
                                   const c10::List<OptionalTensor>& biases, c10::SymInt in_features,
                                   std::int64_t scheme, std::int64_t group, bool may_be_views,
                                   const OptionalTensor& x_values, const OptionalTensor& x_scales,
                                   std::optional<std::int64_t> arch, bool batch_invariant) {
  TORCH_CHECK_VALUE(!values.empty() && values.size() == metadata.size() && values.size() == biases.size(),
                    "warpgemm._packed_linears: each of one or more layers needs values, metadata and a bias or None");
  const Tensor input = autocast(x);
  const LayerOptions options{.request = request_under_modes(arch, batch_invariant)};
  PackedStack stack;
  for (std::size_t i = 0; i < values.size(); ++i) {
    stack.layers.push_back(packed_call(input, PackedWeight::of_module(values[i], metadata[i], scheme, group),
                                       in_features, biases[i], options));
  }

  std::vector<Tensor> results;
  if (may_be_views && stack.is_possible() && !any_needs_gradient(stack.tensors())) {
    const Tensor all = dispatch<PackedStack>(stack);
    c10::SymInt first = 0;
    for (const Tensor& weight : values) {
      results.push_back(all.narrow_symint(-1, first, weight.sym_size(0)));
      first += weight.sym_size(0);
    }
    return results;
  }
  const PackedGemm& first = stack.layers[0];
  TensorPair quantized = given_input(x, first, x_values, x_scales);
  if (!std::get<0>(quantized).defined() && takes_quantized_input(first))
    quantized = dispatch<QuantizeRows>(QuantizeRows{.x = input, .format = input_format(first.weight)});
  for (const PackedGemm& layer : stack.layers) results.push_back(run_packed(layer, quantized));
  return results;
}

// A layer on activation(gate) * up. If the layer quantizes its input, that product is never stored.
Tensor packed_down(const Tensor& gate, const Tensor& up, std::optional<std::string_view> activation,
                   const Tensor& values, const Tensor& metadata, const OptionalTensor& bias,
                   const OptionalTensor& residual, c10::SymInt in_features, std::int64_t scheme, std::int64_t group,
                   std::optional<std::int64_t> arch, bool batch_invariant) {
  const LayerOptions options{.residual = residual, .request = request_under_modes(arch, batch_invariant)};
  PackedGemm layer =
      packed_call(gate, PackedWeight::of_module(values, metadata, scheme, group), in_features, bias, options);
  const Gate hidden{layer.call.a, autocast(up), parse_activation(activation, "gated_mlp"),
                    options.request.batch_invariant};
  if (!takes_quantized_input(layer) || any_needs_gradient(hidden.tensors()) || any_has_tangent(hidden.tensors())) {
    layer.call.a = dispatch<Gate>(hidden);
    return run_packed(layer);
  }
  return run_packed(layer, dispatch<QuantizeRows>(QuantizeRows{.x = hidden.gate,
                                                               .format = input_format(layer.weight),
                                                               .up = hidden.up,
                                                               .activation = hidden.activation,
                                                               .batch_invariant = hidden.batch_invariant}));
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(warpgemm, library) {
  define_private<Gate>(library);
  define_private<Permute>(library);
  define_private<PackedStack>(library);
  define_public<packed_linear>(
      library,
      "_packed_linear(Tensor x, Tensor values, Tensor metadata, Tensor? bias, Tensor? residual, "
      "SymInt in_features, int scheme, int group, str? activation=None, ScalarType? out_dtype=None, int? arch=None, "
      "bool batch_invariant=False, Tensor? x_values=None, Tensor? x_scales=None) -> Tensor");
  define_public<packed_linears>(
      library,
      "_packed_linears(Tensor x, Tensor[] values, Tensor[] metadata, Tensor?[] biases, SymInt in_features, int scheme, "
      "int group, bool may_be_views, Tensor? x_values=None, Tensor? x_scales=None, int? arch=None, "
      "bool batch_invariant=False) -> Tensor[]");
  define_public<packed_down>(
      library,
      "_packed_down(Tensor gate, Tensor up, str? activation, Tensor values, Tensor metadata, Tensor? bias, "
      "Tensor? residual, SymInt in_features, int scheme, int group, int? arch=None, bool batch_invariant=False) -> "
      "Tensor");
}

}  // namespace warpgemm::ops
