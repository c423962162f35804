// The op `_epilogue_backward`: the backward pass of a Call's activation and bias.
#pragma once

#include "ops/common/activation.h"
#include "ops/common/gpu.h"
#include "ops/common/op.h"

namespace warpgemm::ops {

// It returns the gradient of the activation's argument and that of the bias, in `dtype`; each is empty unless wanted.
struct EpilogueBackward {
  static constexpr const char* kSchema =
      "_epilogue_backward(Tensor incoming, Tensor? preactivation, int activation, int dtype, bool wants_gradient, "
      "bool wants_bias_gradient, bool batch_invariant=False) -> (Tensor, Tensor)";

  Tensor grad_output;    // [..., N]
  Tensor preactivation;  // of the same shape; absent without an activation
  Activation activation = Activation::None;
  at::ScalarType dtype = at::kFloat;
  bool wants_gradient = false, wants_bias_gradient = false, batch_invariant = false;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&grad_output, &preactivation}; }

  static EpilogueBackward decode(const Tensor& grad_output, const OptionalTensor& preactivation,
                                 std::int64_t activation, std::int64_t dtype, bool wants_gradient,
                                 bool wants_bias_gradient, bool batch_invariant) {
    EpilogueBackward call{.grad_output = grad_output,
                          .preactivation = preactivation.value_or(Tensor()),
                          .activation = decode_activation(activation),
                          .dtype = decode_dtype(dtype),
                          .wants_gradient = wants_gradient,
                          .wants_bias_gradient = wants_bias_gradient,
                          .batch_invariant = batch_invariant};
    const std::string_view op = "_epilogue_backward";
    const at::ScalarType given = grad_output.scalar_type();
    TORCH_CHECK_TYPE(
        is_real_float(call.dtype) && (given == call.dtype || (given == at::kFloat && is_16_bit(call.dtype))),
        "warpgemm.", op, ": incoming is ", dtype_name(given), ", and cannot give gradients of dtype ",
        dtype_name(call.dtype));
    check_not_scalar(grad_output, "incoming", op);
    if (call.activation != Activation::None) {
      check_alike(call.preactivation, "preactivation", grad_output.sym_sizes(), call.dtype, grad_output.device(), op);
    }
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(grad_output, if_defined(preactivation), code_of(activation), code_of(dtype), wants_gradient,
                      wants_bias_gradient, batch_invariant);
  }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(grad_output, grad_output.sym_sizes(), dtype, wants_gradient),
            empty_result(grad_output, {grad_output.sym_size(-1)}, dtype, wants_bias_gradient)};
  }

  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const bool is_activated = activation != Activation::None;
    const at::ScalarType wide = reference::accumulator_dtype(dtype);
    const Tensor gradient = is_activated ? reference::activate_backward(preactivation.to(wide), activation,
                                                                        grad_output.to(wide), batch_invariant)
                                         : grad_output;
    const auto unwanted = [&] { return gradient.new_empty({0}, dtype); };
    const auto rounded = [&] {
      return is_activated ? reference::rounded(gradient, dtype) : reference::fresh_copy(gradient, dtype);
    };
    return {wants_gradient ? rounded() : unwanted(),
            wants_bias_gradient ? as_rows(gradient).sum(0).to(dtype) : unwanted()};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(grad_output);
    if (!gpu.has_code()) return reference();
    const Extent extent = extent_of(grad_output);
    const Folding folding = rows_of(grad_output);
    EpilogueBackward folded = *this;
    Tensor gradient = gpu.allocate(grad_output.sizes(), dtype, wants_gradient);
    Tensor bias_gradient = gpu.allocate({extent.columns}, dtype, wants_bias_gradient);
    gpu.launch_pass(pass::BiasActivationBackward{
        .rows = extent.rows,
        .columns = extent.columns,
        .type = data_type(dtype),
        .grad_output = folding.view(folded.grad_output),
        .preactivation = activation == Activation::None ? Matrix() : folding.view(folded.preactivation),
        .gradient = wants_gradient ? folding.view(gradient) : Matrix(),
        .bias_gradient = wants_bias_gradient ? row_view(bias_gradient) : Matrix(),
        .activation = activation});
    return {gradient, bias_gradient};
  }
};

}  // namespace warpgemm::ops
