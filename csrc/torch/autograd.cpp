// The gradients of the private ops, but for `_gated`, which is in block_autograd.cpp.
#include "autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <bit>
#include <vector>

#include "block_calls.h"
#include "reference.h"

namespace warpgemm::ops {

bool any_needs_gradient(Tensors tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](const Tensor* tensor) {
           return tensor->defined() && tensor->requires_grad();
         });
}

bool any_has_tangent(Tensors tensors) {
  return std::ranges::any_of(
      tensors, [](const Tensor* tensor) { return tensor->defined() && tensor->_fw_grad(/*level=*/0).defined(); });
}

void save_presence(Tensors inputs, AutogradContext& context) {
  std::uint64_t present = 0;
  for (std::size_t input = 0; input < inputs.size(); ++input) present |= (inputs[input]->defined() ? 1U : 0U) << input;
  context.saved_data["present"] = static_cast<std::int64_t>(present);
}

bool is_wanted(AutogradContext& context, unsigned input) {
  const auto present = static_cast<std::uint64_t>(context.saved_data["present"].toInt());
  const std::uint64_t own = std::uint64_t{1} << input;
  return (present & own) != 0 && context.needs_input_grad(std::popcount(present & (own - 1)));
}

bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

Tensor placeholder_for(const Call& call) {
  return call.a.new_empty({}, call.out_dtype).expand_symint(call.output_sizes());
}

namespace {

// Gives the real value the placeholder's history.
struct FillPlaceholder : torch::autograd::Function<FillPlaceholder> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): PyTorch's name

  static Tensor forward(AutogradContext* context, const Tensor& /*placeholder*/, c10::function_ref<Tensor()> compute) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->set_materialize_grads(false);
    return compute();
  }

  static variable_list backward(AutogradContext* /*context*/, const variable_list& incoming) {
    return {incoming[0], Tensor()};
  }
};

}  // namespace

Tensor fill_placeholder(const Tensor& placeholder, c10::function_ref<Tensor()> compute) {
  return FillPlaceholder::apply(placeholder, compute);
}

void ProductGradients::save(const Call& call, AutogradContext& context, const std::string& key) {
  const bool transposed = TORCH_GUARD_OR_FALSE(call.b.sym_stride(-2).sym_eq(1));
  context.saved_data["alpha"] = call.alpha;
  context.saved_data[key] =
      std::vector<std::int64_t>{code_of(call.activation),
                                code_of(is_8_bit(call.a.scalar_type()) ? call.out_dtype : call.a.scalar_type()),
                                code_of(call.request.op_class),
                                code_of(call.request.arch),
                                call.request.batch_invariant ? 1 : 0,
                                call.b.dim(),
                                transposed ? 1 : 0};
}

ProductGradients::ProductGradients(AutogradContext& context, const std::string& key)
    : alpha_(context.saved_data["alpha"].toScalar()) {
  const std::vector<std::int64_t> codes = context.saved_data[key].toIntVector();
  activation_ = static_cast<Activation>(codes[0]);
  dtype_ = static_cast<at::ScalarType>(codes[1]);
  request_ = decode_request(codes[2], codes[3], codes[4] != 0);
  b_is_batched_ = codes[5] > 2;
  b_is_transposed_ = codes[6] != 0;
}

Call ProductGradients::call_for_a(const Tensor& gradient, const Tensor& b) const {
  return {.a = gradient, .b = b.mT(), .alpha = alpha_, .out_dtype = dtype_, .request = request_};
}

// b's is in b's own layout, so that accumulating it needs no copy. A shared b sums over all the rows of a, and so has
// nothing to keep invariant.
TensorPair ProductGradients::of_b_and_bias(const Tensor& gradient, const Tensor& a, bool wants_b,
                                           bool wants_bias) const {
  Tensor of_b;
  if (wants_b) {
    const auto columns = [&](const Tensor& tensor) {
      return (b_is_batched_ || tensor.dim() == 2 ? tensor : tensor.unsqueeze(0).flatten(0, -2)).mT();
    };
    Call call{.a = columns(b_is_transposed_ ? a : gradient),
              .b = columns(b_is_transposed_ ? gradient : a),
              .alpha = alpha_,
              .out_dtype = dtype_,
              .request = request_};
    call.request.batch_invariant = request_.batch_invariant && b_is_batched_;
    if (wants_bias && !b_is_batched_ && !b_is_transposed_) return dispatch<kGemmSumming>(call);
    of_b = b_is_transposed_ ? dispatch<kGemm>(call).mT() : dispatch<kGemm>(call);
  }
  if (!wants_bias) return {of_b, Tensor()};
  const BackwardCall sum{.incoming = gradient, .dtype = dtype_, .wants_bias_gradient = true};
  return {of_b, std::get<1>(dispatch<kEpilogueBackward>(sum))};
}

namespace {

// With an activation, its argument is a second output, and is saved as one. So it has a history, and a second
// derivative flows back through it without saving or recomputing anything more.
struct GemmFunction : torch::autograd::Function<GemmFunction> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): PyTorch's name

  enum Input : std::uint8_t { kA, kB, kC, kBias, kResidual, kCall, kDefers, kInputs };

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b, const OptionalTensor& c,
                               const OptionalTensor& bias, const OptionalTensor& /*residual*/, const Call& call,
                               bool defers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool reaches_sum =
        a.requires_grad() || b.requires_grad() || (c && c->requires_grad()) || (bias && bias->requires_grad());
    const bool saves = reaches_sum && call.activation != Activation::None;
    const auto [output, preactivation] =
        saves ? dispatch<kGemmSaving>(call)
              : TensorPair(defers ? placeholder_for(call) : dispatch<kGemm>(call), Tensor());

    context->set_materialize_grads(false);
    context->save_for_backward({b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), preactivation});
    if (c) context->saved_data["beta"] = call.beta;
    save_presence(call.tensors(), *context);
    ProductGradients::save(call, *context);
    return saves ? variable_list{output, preactivation} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    return gradients_from(context, incoming, context->get_saved_variables());
  }

  // `saved` begins with a, b and the activation's argument. The engine sums the gradient of a broadcast input down to
  // its shape, and casts it to its dtype.
  static variable_list gradients_from(AutogradContext* context, const variable_list& incoming,
                                      const variable_list& saved) {
    const ProductGradients product(*context);
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    const bool multiplies = wanted(kA) || wanted(kB);

    variable_list gradients(kInputs);
    if (wanted(kResidual)) gradients[kResidual] = incoming[0];
    if (!multiplies && !wanted(kC) && !wanted(kBias)) return gradients;

    // From the output's gradient to that of the sum, which is the activation's argument. If that takes a pass, the
    // bias's gradient comes from the same one.
    BackwardCall step{.incoming = incoming[0],
                      .preactivation = saved[2],
                      .activation = product.activation(),
                      .dtype = product.dtype(),
                      .batch_invariant = product.request().batch_invariant};
    if (incoming.size() > 1 && incoming[1].defined()) step = joined(step, incoming[1]);
    if (!step.incoming.defined()) return gradients;
    const bool activated = step.activation != Activation::None;
    const bool takes_pass = activated || step.incoming.scalar_type() != step.dtype;
    step.wants_gradient = multiplies || (activated && wanted(kC));
    step.wants_bias_gradient = wanted(kBias);
    Tensor gradient = step.incoming;
    Tensor of_bias;
    if (takes_pass && (step.wants_gradient || step.wants_bias_gradient))
      std::tie(gradient, of_bias) = dispatch<kEpilogueBackward>(step);

    if (wanted(kA)) gradients[kA] = dispatch<kGemm>(product.call_for_a(gradient, saved[1]));
    std::tie(gradients[kB], gradients[kBias]) =
        product.of_b_and_bias(gradient, saved[0], wanted(kB), wanted(kBias) && !takes_pass);
    if (wanted(kBias) && takes_pass) gradients[kBias] = of_bias;
    if (wanted(kC)) {
      const Tensor& unrounded = activated ? gradient : step.incoming;
      const c10::Scalar beta = context->saved_data["beta"].toScalar();
      gradients[kC] = is_constant(beta, 1) ? unrounded : unrounded.mul(beta);
    }
    return gradients;
  }

 private:
  // In a double backward the sum has a gradient of its own, beside the one that comes through the activation.
  static BackwardCall joined(BackwardCall step, const Tensor& own) {
    step.wants_gradient = true;
    const Tensor total = step.incoming.defined() ? std::get<0>(dispatch<kEpilogueBackward>(step)).add(own) : own;
    return {.incoming = total, .dtype = step.dtype};
  }
};

// The gradients of a dense product with the unpacked weight. So they pass straight through the rounding of an input
// that is quantized, and of a sparse weight's, only those of the kept values remain.
struct PackedFunction : torch::autograd::Function<PackedFunction> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming): PyTorch's name

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& values,
                               const OptionalTensor& /*c*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& /*residual*/, const PackedCall& packed, bool defers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [output, preactivation] =
        defers ? TensorPair(placeholder_for(packed.call), Tensor()) : dispatch<kPacked>(packed);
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

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    variable_list saved = context->get_saved_variables();
    if (is_wanted(*context, GemmFunction::kA)) {
      const std::vector<std::int64_t> codes = context->saved_data["weight"].toIntVector();
      saved[1] = dispatch<kUnpack>(UnpackCall{.weight = PackedWeight::decode(saved[1], saved[3], codes[0], codes[1]),
                                              .columns = context->saved_data["columns"].toSymInt(),
                                              .dtype = ProductGradients(*context).dtype()});
    }
    variable_list gradients = GemmFunction::gradients_from(context, incoming, saved);
    Tensor& of_values = gradients[GemmFunction::kB];
    if (of_values.defined()) of_values = dispatch<kKeep>(KeepCall{.dense = of_values, .metadata = saved[3]});
    return gradients;
  }
};

// Gradients for scales, and for 8-bit operands, come from ATen's formulas.
TensorPair differentiable_packed(const PackedCall& given) {
  const Call& call = given.call;
  const bool reaches_sum = any_needs_gradient(std::array{&call.a, &call.b, &call.c, &call.bias});
  const bool reaches_8_bits = (given.a_scale.defined() && any_needs_gradient(std::array{&call.a})) ||
                              (given.weight.scheme != Scheme::Sparse && any_needs_gradient(std::array{&call.b}));
  if (any_has_tangent(given.tensors()) || reaches_8_bits ||
      any_needs_gradient(std::array{&given.a_scale, &given.weight.metadata}))
    return reference::packed_product(given);
  if (!any_needs_gradient(call.tensors())) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch<kPacked>(given);
  }
  PackedCall packed = given;
  packed.saves = given.saves || (reaches_sum && call.activation != Activation::None);
  const bool defers = !packed.saves && has_saved_tensor_hooks();
  variable_list outputs = PackedFunction::apply(call.a, call.b, if_defined(call.c), if_defined(call.bias),
                                                if_defined(call.residual), packed, defers);
  if (defers) outputs[0] = fill_placeholder(outputs[0], [&] { return std::get<0>(dispatch<kPacked>(packed)); });
  return {outputs[0], given.saves ? outputs[1] : call.a.new_empty({0}, given.results())};
}

// Rounding has no gradient.
TensorPair quantize_rows(const QuantizeCall& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch<kQuantizeRows>(call);
}

variable_list record(const Call& call) {
  const bool defers = call.activation == Activation::None && has_saved_tensor_hooks();
  variable_list outputs = GemmFunction::apply(call.a, call.b, if_defined(call.c), if_defined(call.bias),
                                              if_defined(call.residual), call, defers);
  if (defers) outputs[0] = fill_placeholder(outputs[0], [&] { return dispatch<kGemm>(call); });
  return outputs;
}

Tensor differentiable_gemm(const Call& call) {
  if (any_has_tangent(call.tensors())) return reference::gemm(call);
  if (any_needs_gradient(call.tensors())) return record(call)[0];
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch<kGemm>(call);
}

// The ops of a backward pass need gradients only for higher derivatives. ATen's formulas give those.
template <const auto& Op, auto Reference, class AnyCall>
auto differentiable_by_aten(const AnyCall& call) {
  if (any_has_tangent(call.tensors()) || any_needs_gradient(call.tensors())) return Reference(call);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch<Op>(call);
}

// A decomposed program holds this op, and may run with grad.
TensorPair differentiable_gemm_saving(const Call& call) {
  const bool is_second_output =
      call.activation != Activation::None && any_needs_gradient(std::array{&call.a, &call.b, &call.c, &call.bias});
  if (is_second_output && !any_has_tangent(call.tensors())) {
    const variable_list outputs = record(call);
    return {outputs[0], outputs[1]};
  }
  return differentiable_by_aten<kGemmSaving, reference::gemm_saving>(call);
}

template <const auto& Op, auto Reference>
void differentiate_by_aten(torch::Library& library) {
  Op.template implement<differentiable_by_aten<Op, Reference>>(library);
}

}  // namespace

TORCH_LIBRARY_IMPL(warpgemm, Autograd, library) {
  kGemm.implement<differentiable_gemm>(library);
  kGemmSaving.implement<differentiable_gemm_saving>(library);
  differentiate_by_aten<kGemmSumming, reference::gemm_summing>(library);
  differentiate_by_aten<kEpilogueBackward, reference::epilogue_backward>(library);
  differentiate_by_aten<kGemmPair, reference::gemm_pair>(library);
  differentiate_by_aten<kHiddenBackward, reference::hidden_backward>(library);
  kPacked.implement<differentiable_packed>(library);
  kQuantizeRows.implement<quantize_rows>(library);
  differentiate_by_aten<kUnpack, reference::unpack>(library);
  differentiate_by_aten<kKeep, reference::keep>(library);
}

}  // namespace warpgemm::ops
