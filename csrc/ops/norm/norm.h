// The ops `_norm` and `_norm_backward`: RMSNorm or LayerNorm over the last dimension, with the residual.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "ops/common/autograd.h"
#include "ops/common/vectors.h"
#include "ops/norm/formula.h"

namespace warpgemm::ops {

// Whether the passes take rows like x's, with results or gradients of the other dtype.
inline bool has_norm_kernel(const Gpu& gpu, const Tensor& x, at::ScalarType other) {
  const at::ScalarType own = x.scalar_type();
  const bool has_types =
      own != at::kDouble && other != at::kDouble && (own == other || own == at::kFloat || other == at::kFloat);
  return gpu.has_code() && has_types && x.numel() > 0 && x.size(-1) % 8 == 0 &&
         x.size(-1) <= pass::NormFormula::kMostColumns;
}

// `weight` is the formula's, as the passes read it.
inline pass::NormFormula pass_formula(const NormFormula& formula, const Tensor& x, Tensor& weight) {
  const Extent extent = extent_of(x);
  return {.rows = extent.rows,
          .columns = extent.columns,
          .weight = row_view(weight),
          .eps = static_cast<float>(formula.eps),
          .weight_offset = static_cast<float>(formula.weight_offset),
          .is_centered = formula.is_centered};
}

// It returns x's gradient, and `parameter_rows` rows in `parameter_dtype`: the weight's gradient, and then the bias's.
struct NormBackward {
  static constexpr const char* kSchema =
      "_norm_backward(Tensor incoming, Tensor x, Tensor? weight, Tensor? passed, float eps, float weight_offset, "
      "bool centered, int parameter_rows, int parameter_dtype) -> (Tensor, Tensor)";

  Tensor grad_y, x;
  Tensor grad_sum;  // optional: added to x's gradient
  NormFormula formula;
  std::int64_t parameter_rows = 0;
  at::ScalarType parameter_dtype = at::kFloat;

  [[nodiscard]] std::array<const Tensor*, 4> tensors() const { return {&grad_y, &x, &formula.weight, &grad_sum}; }

  static NormBackward decode(const Tensor& grad_y, const Tensor& x, const OptionalTensor& weight,
                             const OptionalTensor& grad_sum, double eps, double weight_offset, bool is_centered,
                             std::int64_t parameter_rows, std::int64_t parameter_dtype) {
    const std::string_view op = "_norm_backward";
    NormBackward call{.grad_y = grad_y,
                      .x = x,
                      .grad_sum = grad_sum.value_or(Tensor()),
                      .formula = {.weight = weight.value_or(Tensor()),
                                  .eps = eps,
                                  .weight_offset = weight_offset,
                                  .is_centered = is_centered},
                      .parameter_rows = parameter_rows,
                      .parameter_dtype = decode_dtype(parameter_dtype)};
    check_is_real_float(x, "x", op);
    check_is_real_float(grad_y, "incoming", op);
    check_not_scalar(x, "x", op);
    check_alike(grad_y, "incoming", x.sym_sizes(), grad_y.scalar_type(), x.device(), op);
    if (call.grad_sum.defined()) check_alike(call.grad_sum, "passed", x, op);
    check_norm_parameter(call.formula.weight, "weight", x.sym_size(-1), x, op);
    TORCH_CHECK_VALUE(parameter_rows >= 0 && parameter_rows <= 2 && is_real_float(call.parameter_dtype), "warpgemm.",
                      op, ": parameter_rows must be from 0 to 2, and parameter_dtype a real float's");
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(grad_y, x, if_defined(formula.weight), if_defined(grad_sum), formula.eps, formula.weight_offset,
                      formula.is_centered, parameter_rows, code_of(parameter_dtype));
  }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(x, x.sym_sizes(), x.scalar_type()),
            empty_result(x, {c10::SymInt(parameter_rows), x.sym_size(-1)}, parameter_dtype)};
  }

  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const Tensor wide = widened(x);
    const Tensor incoming = grad_y.to(wide.scalar_type());
    const auto [of_x, of_weight] = formula.backward(wide, incoming);
    const Tensor of_parameters =
        at::stack({of_weight, NormFormula::sum_of_rows(incoming)}).narrow(0, 0, parameter_rows);
    return {reference::rounded(grad_sum.defined() ? of_x + grad_sum : of_x, x.scalar_type()),
            reference::fresh_copy(of_parameters, parameter_dtype)};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(x);
    if (!has_norm_kernel(gpu, x, grad_y.scalar_type()) || parameter_dtype == at::kDouble) return reference();
    const Folding rows = rows_of(x);
    std::array inputs{with_vector_rows(x), with_vector_rows(grad_y), with_vector_rows(grad_sum)};
    Tensor weight = beside(formula.weight, x.scalar_type());
    pass::NormBackward args{.formula = pass_formula(formula, x, weight),
                            .x = rows.view(inputs[0]),
                            .grad_y = rows.view(inputs[1]),
                            .grad_sum = rows.view(inputs[2]),
                            .sums_bias = parameter_rows == 2,
                            .blocks = std::min(rows.rows(), gpu.machine().device.sm_count)};
    Tensor of_x = gpu.allocate(x.sizes(), x.scalar_type());
    Tensor partial = gpu.allocate({args.blocks, parameter_rows * x.size(-1)}, at::kFloat);
    const Tensor of_parameters = gpu.allocate({parameter_rows, x.size(-1)}, parameter_dtype);
    args.grad_x = rows.view(of_x);
    if (parameter_rows > 0) args.partial_gradients = rows_of(partial).view(partial);
    gpu.launch_pass(args);
    if (parameter_rows > 0) add_up_rows(gpu, args.partial_gradients, args.blocks, of_parameters);
    return {of_x, of_parameters};
  }
};

// It returns the normalised sum x + residual, and that sum; without a residual, the second result is empty.
struct Norm {
  static constexpr const char* kSchema =
      "_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, float weight_offset, bool centered, "
      "int out_dtype) -> (Tensor, Tensor)";

  Tensor x, residual, bias;
  NormFormula formula;
  at::ScalarType out_dtype = at::kFloat;

  [[nodiscard]] std::array<const Tensor*, 4> tensors() const { return {&x, &residual, &formula.weight, &bias}; }

  void check(std::string_view op) const {
    TORCH_CHECK_TYPE(is_dense(x), "warpgemm.", op, ": x must be a dense tensor");
    check_is_real_float(x, "x", op);
    check_not_scalar(x, "x", op);
    if (residual.defined()) check_alike(residual, "residual", x, op);
    check_norm_parameter(formula.weight, "weight", x.sym_size(-1), x, op);
    check_norm_parameter(bias, "bias", x.sym_size(-1), x, op);
    check_eps(formula.eps, op);
    TORCH_CHECK_TYPE(is_real_float(out_dtype), "warpgemm.", op, ": out_dtype is ", dtype_name(out_dtype),
                     ", but must be float16, bfloat16, float32 or float64");
  }

  static Norm decode(const Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
                     const OptionalTensor& bias, double eps, double weight_offset, bool is_centered,
                     std::int64_t out_dtype) {
    Norm call{.x = x,
              .residual = residual.value_or(Tensor()),
              .bias = bias.value_or(Tensor()),
              .formula = {.weight = weight.value_or(Tensor()),
                          .eps = eps,
                          .weight_offset = weight_offset,
                          .is_centered = is_centered},
              .out_dtype = decode_dtype(out_dtype)};
    call.check("_norm");
    return call;
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(x, if_defined(residual), if_defined(formula.weight), if_defined(bias), formula.eps,
                      formula.weight_offset, formula.is_centered, code_of(out_dtype));
  }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(x, x.sym_sizes(), out_dtype),
            empty_result(x, x.sym_sizes(), x.scalar_type(), residual.defined())};
  }

  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const Tensor sum = (residual.defined() ? x + residual : x).contiguous();
    const Tensor y = formula.forward(widened(sum));
    return {reference::rounded(bias.defined() ? y + bias : y, out_dtype), residual.defined() ? sum : x.new_empty({0})};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(x);
    return has_norm_kernel(gpu, x, out_dtype) ? launch(gpu) : reference();
  }

  [[nodiscard]] TensorPair launch(const Gpu& gpu, const pass::EightBits& quantized = {}) const {
    const auto is_narrow = [&](const Tensor& one) { return !one.defined() || one.scalar_type() == x.scalar_type(); };
    const at::ScalarType parameter_dtype = is_narrow(formula.weight) && is_narrow(bias) ? x.scalar_type() : at::kFloat;
    std::array parameters{beside(formula.weight, parameter_dtype), beside(bias, parameter_dtype)};
    std::array inputs{with_vector_rows(x), with_vector_rows(residual)};
    const pass::NormFormula constants = pass_formula(formula, x, parameters[0]);
    const Folding rows = rows_of(x);
    Tensor y = gpu.allocate(x.sizes(), out_dtype);
    Tensor sum = gpu.allocate(x.sizes(), x.scalar_type(), residual.defined());
    gpu.launch_pass(pass::Norm{.formula = constants,
                               .x = rows.view(inputs[0]),
                               .residual = rows.view(inputs[1]),
                               .sum = residual.defined() ? rows.view(sum) : Matrix(),
                               .bias = row_view(parameters[1]),
                               .y = rows.view(y),
                               .quantized = quantized});
    return {y, sum};
  }

  [[nodiscard]] TensorPair autograd() const;
};

// Its second output is the sum, or without a residual, x itself. The gradient that reaches that output is added to the
// norm's own inside the backward kernel.
struct NormFunction : Function<NormFunction> {
  enum Input : std::uint8_t { kX, kResidual, kWeight, kBias, kCall, kInputs };

  static variable_list forward(AutogradContext* context, const Tensor& x, const OptionalTensor& residual,
                               const OptionalTensor& /*weight*/, const OptionalTensor& /*bias*/, const Norm& call) {
    const auto [y, added] = dispatch_below_autograd<Norm>(call);
    const Tensor& sum = residual ? added : x;
    const Tensor& weight = call.formula.weight;
    const bool has_one_dtype = weight.defined() && (!call.bias.defined() || call.bias.dtype() == weight.dtype());
    context->set_materialize_grads(false);
    context->save_for_backward({sum, weight});
    save_presence(call.tensors(), *context);
    context->saved_data["eps"] = call.formula.eps;
    context->saved_data["weight_offset"] = call.formula.weight_offset;
    context->saved_data["is_centered"] = call.formula.is_centered;
    context->saved_data["can_repeat"] =  // for SavedInput
        weight.defined() && !call.bias.defined() && !call.formula.is_centered && !has_saved_tensor_hooks();
    context->saved_data["parameter_dtype"] =
        code_of(has_one_dtype ? weight.scalar_type() : reference::accumulator_dtype(x.scalar_type()));
    return {y, sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const auto wanted = [&](Input input) { return is_wanted(*context, input); };
    variable_list gradients(kInputs);
    Tensor of_sum = grad_outputs[1];
    if (grad_outputs[0].defined()) {
      const variable_list saved = context->get_saved_variables();
      auto& data = context->saved_data;
      Tensor of_parameters;
      std::tie(of_sum, of_parameters) =
          dispatch<NormBackward>(NormBackward{.grad_y = grad_outputs[0],
                                              .x = saved[0],
                                              .grad_sum = of_sum,
                                              .formula = {.weight = saved[1],
                                                          .eps = data["eps"].toDouble(),
                                                          .weight_offset = data["weight_offset"].toDouble(),
                                                          .is_centered = data["is_centered"].toBool()},
                                              .parameter_rows = wanted(kBias) ? 2 : static_cast<int>(wanted(kWeight)),
                                              .parameter_dtype = decode_dtype(data["parameter_dtype"].toInt())});
      if (wanted(kWeight)) gradients[kWeight] = of_parameters[0];
      if (wanted(kBias)) gradients[kBias] = of_parameters[1];
    }
    if (wanted(kX)) gradients[kX] = of_sum;
    if (wanted(kResidual)) gradients[kResidual] = of_sum;
    return gradients;
  }
};

inline variable_list record(const Norm& call) {
  return NormFunction::apply(call.x, if_defined(call.residual), if_defined(call.formula.weight), if_defined(call.bias),
                             call);
}

inline TensorPair Norm::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  const variable_list outputs = record(*this);
  return {outputs[0], residual.defined() ? outputs[1] : x.new_empty({0})};
}

}  // namespace warpgemm::ops
