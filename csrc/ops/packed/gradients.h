// The autograd of `_packed`.
#pragma once

#include "ops/linear/gradients.h"
#include "ops/packed/packed_gemm.h"

namespace warpgemm::ops {

// The gradients of a dense product with the unpacked weight. So they pass straight through the rounding of an input
// that is quantized, and of a sparse weight's, only those of the kept values remain.
struct PackedFunction : Function<PackedFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& values,
                               const OptionalTensor& /*c*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& /*residual*/, const PackedGemm& packed, bool defers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [output, preactivation] =
        defers ? TensorPair(placeholder_for(packed.call), Tensor()) : dispatch<PackedGemm>(packed);
    const PackedWeight& weight = packed.weight;
    context->set_materialize_grads(false);
    context->save_for_backward({values.requires_grad() ? a : Tensor(), a.requires_grad() ? values : Tensor(),
                                packed.saves ? preactivation : Tensor(), weight.metadata});
    context->saved_data["beta"] = packed.call.beta;
    context->saved_data["weight"] = std::vector<std::int64_t>{code_of(weight.scheme), weight.group};
    context->saved_data["columns"] = a.sym_size(-1);
    save_presence(packed.call.tensors(), *context);
    ProductGradients::save(packed.call, *context);
    return packed.saves ? variable_list{output, preactivation} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    variable_list saved = context->get_saved_variables();
    if (is_wanted(*context, GemmFunction::kA)) {
      const std::vector<std::int64_t> codes = context->saved_data["weight"].toIntVector();
      saved[1] = dispatch<Unpack>(Unpack{.weight = PackedWeight::decode(saved[1], saved[3], codes[0], codes[1]),
                                         .columns = context->saved_data["columns"].toSymInt(),
                                         .dtype = ProductGradients(*context).dtype()});
    }
    variable_list gradients = GemmFunction::gradients_from(context, grad_outputs, saved);
    Tensor& of_values = gradients[GemmFunction::kB];
    if (of_values.defined()) of_values = dispatch<Compress>(Compress{.dense = of_values, .metadata = saved[3]});
    return gradients;
  }
};

// Gradients for scales, and for 8-bit operands, come from ATen's formulas.
inline TensorPair PackedGemm::autograd() const {
  const bool reaches_sum = any_needs_gradient(std::array{&call.a, &call.b, &call.c, &call.bias});
  const bool reaches_8_bits = (a_scale.defined() && any_needs_gradient(std::array{&call.a})) ||
                              (weight.scheme != Scheme::Sparse && any_needs_gradient(std::array{&call.b}));
  if (any_has_tangent(tensors()) || reaches_8_bits || any_needs_gradient(std::array{&a_scale, &weight.metadata}))
    return reference();
  if (!any_needs_gradient(call.tensors())) return dispatch_below_autograd<PackedGemm>(*this);
  PackedGemm packed = *this;
  packed.saves = saves || (reaches_sum && call.activation != Activation::None);
  const bool defers = !packed.saves && has_saved_tensor_hooks();
  variable_list outputs = PackedFunction::apply(call.a, call.b, if_defined(call.c), if_defined(call.bias),
                                                if_defined(call.residual), packed, defers);
  if (defers)
    outputs[0] = FillPlaceholder::apply(outputs[0], [&] { return std::get<0>(dispatch<PackedGemm>(packed)); });
  return {outputs[0], saves ? outputs[1] : call.a.new_empty({0}, results())};
}

}  // namespace warpgemm::ops
