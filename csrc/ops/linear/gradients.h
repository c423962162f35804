// The autograd of `_gemm` and `_gemm_saving`, whose parts the MLP's and the packed weights' autograd reuse.
#pragma once

#include <vector>

#include "ops/common/autograd.h"
#include "ops/linear/gemm.h"

namespace warpgemm::ops {

inline Tensor placeholder_for(const Call& call) {
  return call.a.new_empty({}, call.out_dtype).expand_symint(call.output_sizes());
}

// The gradients of a Call's product, given that of the activation's argument.
class ProductGradients {
 public:
  // It saves plain numbers under `key`, which compiled autograd can read.
  static void save(const Call& call, AutogradContext& context, const std::string& key = "product") {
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

  explicit ProductGradients(AutogradContext& context, const std::string& key = "product")
      : alpha_(context.saved_data["alpha"].toScalar()) {
    const std::vector<std::int64_t> codes = context.saved_data[key].toIntVector();
    activation_ = static_cast<Activation>(codes[0]);
    dtype_ = static_cast<at::ScalarType>(codes[1]);
    request_ = decode_request(codes[2], codes[3], codes[4] != 0);
    b_is_batched_ = codes[5] > 2;
    b_is_transposed_ = codes[6] != 0;
  }

  [[nodiscard]] Call call_for_a(const Tensor& gradient, const Tensor& b) const {
    return {.a = gradient, .b = b.mT(), .alpha = alpha_, .out_dtype = dtype_, .request = request_};
  }

  // Each is undefined unless wanted. b's is in b's own layout, so that accumulating it needs no copy. A shared b sums
  // over all the rows of a, and so has nothing to keep invariant.
  [[nodiscard]] TensorPair of_b_and_bias(const Tensor& gradient, const Tensor& a, bool wants_b, bool wants_bias) const {
    Tensor of_b;
    if (wants_b) {
      const auto columns = [&](const Tensor& tensor) {
        return (b_is_batched_ || tensor.dim() == 2 ? tensor : as_rows(tensor)).mT();
      };
      Call call{.a = columns(b_is_transposed_ ? a : gradient),
                .b = columns(b_is_transposed_ ? gradient : a),
                .alpha = alpha_,
                .out_dtype = dtype_,
                .request = request_};
      call.request.batch_invariant = request_.batch_invariant && b_is_batched_;
      if (wants_bias && !b_is_batched_ && !b_is_transposed_) return dispatch<GemmSumming>(call);
      of_b = b_is_transposed_ ? dispatch<Gemm>(call).mT() : dispatch<Gemm>(call);
    }
    if (!wants_bias) return {of_b, Tensor()};
    const EpilogueBackward sum{.grad_output = gradient, .dtype = dtype_, .wants_bias_gradient = true};
    return {of_b, std::get<1>(dispatch<EpilogueBackward>(sum))};
  }

  [[nodiscard]] bool b_is_transposed() const { return b_is_transposed_; }
  [[nodiscard]] Activation activation() const { return activation_; }
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  [[nodiscard]] const plan::Request& request() const { return request_; }

 private:
  c10::Scalar alpha_;
  Activation activation_;
  at::ScalarType dtype_;
  plan::Request request_;
  bool b_is_batched_, b_is_transposed_;
};

// With an activation, its argument is a second output, and is saved as one. So it has a history, and a second
// derivative flows back through it without saving or recomputing anything more.
struct GemmFunction : Function<GemmFunction> {
  enum Input : std::uint8_t { kA, kB, kC, kBias, kResidual, kCall, kDefers, kInputs };

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b, const OptionalTensor& c,
                               const OptionalTensor& bias, const OptionalTensor& /*residual*/, const Call& call,
                               bool defers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const bool reaches_sum =
        a.requires_grad() || b.requires_grad() || (c && c->requires_grad()) || (bias && bias->requires_grad());
    const bool saves = reaches_sum && call.activation != Activation::None;
    const auto [output, preactivation] =
        saves ? dispatch<GemmSaving>(call)
              : TensorPair(defers ? placeholder_for(call) : dispatch<Gemm>(call), Tensor());

    context->set_materialize_grads(false);
    context->save_for_backward({b.requires_grad() ? a : Tensor(), a.requires_grad() ? b : Tensor(), preactivation});
    if (c) context->saved_data["beta"] = call.beta;
    save_presence(call.tensors(), *context);
    ProductGradients::save(call, *context);
    return saves ? variable_list{output, preactivation} : variable_list{output};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return gradients_from(context, grad_outputs, context->get_saved_variables());
  }

  // `saved` begins with a, b and the activation's argument. The engine sums the gradient of a broadcast input down to
  // its shape, and casts it to its dtype.
  static variable_list gradients_from(AutogradContext* context, const variable_list& grad_outputs,
                                      const variable_list& saved) {
    const ProductGradients product(*context);
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    const bool multiplies = wanted(kA) || wanted(kB);

    variable_list gradients(kInputs);
    if (wanted(kResidual)) gradients[kResidual] = grad_outputs[0];
    if (!multiplies && !wanted(kC) && !wanted(kBias)) return gradients;

    // From the output's gradient to that of the sum, which is the activation's argument. If that takes a pass, the
    // bias's gradient comes from the same one.
    EpilogueBackward step{.grad_output = grad_outputs[0],
                          .preactivation = saved[2],
                          .activation = product.activation(),
                          .dtype = product.dtype(),
                          .batch_invariant = product.request().batch_invariant};
    if (grad_outputs.size() > 1 && grad_outputs[1].defined()) step = joined(step, grad_outputs[1]);
    if (!step.grad_output.defined()) return gradients;
    const bool activated = step.activation != Activation::None;
    const bool takes_pass = activated || step.grad_output.scalar_type() != step.dtype;
    step.wants_gradient = multiplies || (activated && wanted(kC));
    step.wants_bias_gradient = wanted(kBias);
    Tensor gradient = step.grad_output;
    Tensor of_bias;
    if (takes_pass && (step.wants_gradient || step.wants_bias_gradient))
      std::tie(gradient, of_bias) = dispatch<EpilogueBackward>(step);

    if (wanted(kA)) gradients[kA] = dispatch<Gemm>(product.call_for_a(gradient, saved[1]));
    std::tie(gradients[kB], gradients[kBias]) =
        product.of_b_and_bias(gradient, saved[0], wanted(kB), wanted(kBias) && !takes_pass);
    if (wanted(kBias) && takes_pass) gradients[kBias] = of_bias;
    if (wanted(kC)) {
      const Tensor& unrounded = activated ? gradient : step.grad_output;
      const c10::Scalar beta = context->saved_data["beta"].toScalar();
      gradients[kC] = is_constant(beta, 1) ? unrounded : unrounded.mul(beta);
    }
    return gradients;
  }

 private:
  // In a double backward the sum has a gradient of its own, beside the one that comes through the activation.
  static EpilogueBackward joined(EpilogueBackward step, const Tensor& own) {
    step.wants_gradient = true;
    const Tensor total = step.grad_output.defined() ? std::get<0>(dispatch<EpilogueBackward>(step)).add(own) : own;
    return {.grad_output = total, .dtype = step.dtype};
  }
};

inline variable_list record(const Call& call) {
  const bool defers = call.activation == Activation::None && has_saved_tensor_hooks();
  variable_list outputs = GemmFunction::apply(call.a, call.b, if_defined(call.c), if_defined(call.bias),
                                              if_defined(call.residual), call, defers);
  if (defers) outputs[0] = FillPlaceholder::apply(outputs[0], [&] { return dispatch<Gemm>(call); });
  return outputs;
}

inline Tensor Gemm::autograd() const {
  if (any_has_tangent(tensors())) return reference();
  return any_needs_gradient(tensors()) ? record(*this)[0] : dispatch_below_autograd<Gemm>(*this);
}

// A decomposed program holds this op, and may run with grad.
inline TensorPair GemmSaving::autograd() const {
  const bool is_second_output = activation != Activation::None && any_needs_gradient(std::array{&a, &b, &c, &bias});
  if (!is_second_output || any_has_tangent(tensors())) return differentiate_reference(*this);
  const variable_list outputs = record(*this);
  return {outputs[0], outputs[1]};
}

}  // namespace warpgemm::ops
