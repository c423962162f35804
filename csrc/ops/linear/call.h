// One product with the linear epilogue, in the normal form that the public ops are reduced to, and its checks.
#pragma once

#include <cmath>
#include <functional>

#include "ops/common/arguments.h"

namespace warpgemm::ops {

// activation(alpha * a @ b.mT + beta * c + bias) + residual. An absent tensor is undefined.
struct Call {
  Tensor a;                         // [..., K]
  Tensor b;                         // [N, K], or [..., N, K] with the batch dimensions of an `a` that is [..., M, K]
  Tensor c, residual;               // broadcastable to the output, [..., N]
  Tensor bias;                      // [N]
  c10::Scalar alpha = 1, beta = 1;  // symbolic while a graph is traced
  Activation activation = Activation::None;
  at::ScalarType out_dtype = at::kFloat;
  plan::Request request;

  [[nodiscard]] c10::SymDimVector output_sizes() const {
    c10::SymDimVector sizes(a.sym_sizes().begin(), a.sym_sizes().end());
    sizes.back() = b.sym_size(-2);
    return sizes;
  }

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const { return {&a, &b, &c, &bias, &residual}; }

  static Call decode(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
                     const OptionalTensor& residual, const c10::Scalar& alpha, const c10::Scalar& beta,
                     std::int64_t activation, std::int64_t out_dtype, std::int64_t op_class, std::int64_t arch,
                     bool batch_invariant);
  [[nodiscard]] auto encode() const {
    return std::make_tuple(std::cref(a), std::cref(b), if_defined(c), if_defined(bias), if_defined(residual), alpha,
                           beta, code_of(activation), code_of(out_dtype), code_of(request.op_class),
                           code_of(request.arch), request.batch_invariant);
  }
};

// What the user called the op and its operands.
struct Names {
  std::string_view op, a = "a", b = "b", c = "c", bias = "bias";
};

// fp32 may stand beside 16-bit operands where a value enters or leaves the epilogue.
inline void check_dtype(at::ScalarType dtype, std::string_view name, at::ScalarType expected, bool allows_fp32,
                        const Call& call, const Names& names) {
  const bool or_fp32 = allows_fp32 && is_16_bit(expected);
  TORCH_CHECK_TYPE(dtype == expected || (or_fp32 && dtype == at::kFloat), "warpgemm.", names.op, ": ", name, " is ",
                   dtype_name(dtype), ", but must have the dtype of ",
                   expected == call.a.scalar_type() ? names.a : "the results", ", ", dtype_name(expected),
                   or_fp32 ? ", or be torch.float32" : "");
}

inline void check_integer_epilogue(const Call& call, const Names& names) {
  TORCH_CHECK_VALUE(call.activation == Activation::None, "warpgemm.", names.op, ": activation must be None for int8");
  for (const c10::Scalar* factor : {&call.alpha, &call.beta}) {
    const double value = factor->toDouble();
    TORCH_CHECK_VALUE(value == std::trunc(value) && std::abs(value) <= INT32_MAX, "warpgemm.", names.op,
                      ": for int8, alpha and beta must be whole numbers within int32, not ", value);
  }
}

inline void check_beside_a(const Tensor& tensor, std::string_view name, at::ScalarType expected, bool allows_fp32,
                           const Call& call, const Names& names) {
  if (!tensor.defined()) return;
  check_device(tensor, name, call.a, names.a, names.op);
  check_dtype(tensor.scalar_type(), name, expected, allows_fp32, call, names);
}

inline void check_broadcasts(const Tensor& tensor, std::string_view name, c10::SymIntArrayRef sizes,
                             std::string_view op) {
  const c10::SymIntArrayRef own = tensor.sym_sizes();
  TORCH_CHECK_VALUE(
      own.size() <= sizes.size() && std::ranges::equal(own, sizes.slice(sizes.size() - own.size()), broadcasts),
      "warpgemm.", op, ": ", name, " has shape ", own, ", which does not broadcast to the output's ", sizes);
}

inline void check_shapes(const Call& call, const Names& names) {
  const c10::SymIntArrayRef a = call.a.sym_sizes();
  const c10::SymIntArrayRef b = call.b.sym_sizes();
  const std::size_t batch_dimensions = std::max<std::size_t>(b.size(), 2) - 2;
  const bool batches_agree = b.size() == 2 || (b.size() > 2 && a.size() == b.size() &&
                                               known_equal(a.slice(0, batch_dimensions), b.slice(0, batch_dimensions)));
  TORCH_CHECK_VALUE(!a.empty() && batches_agree, "warpgemm.", names.op, ": ", names.b, " ", b,
                    " must be a matrix, or have the batch dimensions of ", names.a, " ", a);
  TORCH_CHECK_VALUE(a.back().sym_eq(b.back()).expect_true(__FILE__, __LINE__), "warpgemm.", names.op, ": ", names.a,
                    " ", a, " has ", a.back(), " features, but ", names.b, " ", b, " expects ", b.back());
}

inline void check_epilogue(const Call& call, at::ScalarType results, const Names& names) {
  check_beside_a(call.bias, names.bias, results, false, call, names);
  check_beside_a(call.c, names.c, results, true, call, names);
  check_beside_a(call.residual, "residual", results, true, call, names);
  check_dtype(call.out_dtype, "out_dtype", results, true, call, names);

  const c10::SymInt columns = call.b.sym_size(-2);
  TORCH_CHECK_VALUE(!call.bias.defined() || known_equal(call.bias.sym_sizes(), {columns}), "warpgemm.", names.op, ": ",
                    names.bias, " has shape ", call.bias.sym_sizes(), ", but must be a vector of the output's ",
                    columns, " columns");
  if (call.c.defined()) check_broadcasts(call.c, names.c, call.output_sizes(), names.op);
  if (call.residual.defined()) check_broadcasts(call.residual, "residual", call.output_sizes(), names.op);
}

inline void check(const Call& call, const Names& names) {
  const bool is_int8 = call.a.scalar_type() == at::kChar;
  TORCH_CHECK_TYPE(is_real_float(call.a.scalar_type()) || call.a.is_complex() || is_int8, "warpgemm.", names.op, ": ",
                   names.a, " is ", dtype_name(call.a.scalar_type()),
                   ", but its dtype must be float16, bfloat16, float32, ", "float64, int8 or complex");
  check_beside_a(call.b, names.b, call.a.scalar_type(), false, call, names);
  TORCH_CHECK_TYPE(call.a.is_complex() || !(call.alpha.isComplex() || call.beta.isComplex()), "warpgemm.", names.op,
                   ": alpha and beta must be real, since ", names.a, " is");
  TORCH_CHECK_VALUE(!(call.a.is_complex() && call.a.is_cuda() && call.request.insists()), "warpgemm.", names.op,
                    ": no op_class multiplies complex dtypes; leave it as None, outside use_arch, and ATen runs");
  if (is_int8) check_integer_epilogue(call, names);
  check_shapes(call, names);
  check_epilogue(call, result_dtype(call.a.scalar_type()), names);
}

inline Call Call::decode(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
                         const OptionalTensor& residual, const c10::Scalar& alpha, const c10::Scalar& beta,
                         std::int64_t activation, std::int64_t out_dtype, std::int64_t op_class, std::int64_t arch,
                         bool batch_invariant) {
  Call call{.a = a,
            .b = b,
            .c = c.value_or(Tensor()),
            .residual = residual.value_or(Tensor()),
            .bias = bias.value_or(Tensor()),
            .alpha = alpha,
            .beta = beta,
            .activation = decode_activation(activation),
            .out_dtype = decode_dtype(out_dtype),
            .request = decode_request(op_class, arch, batch_invariant)};
  check(call, {.op = "_gemm"});
  return call;
}

// A Call that must be a plain layer: real floats, a matrix for its weight, and results of the operands' dtype.
inline Call checked_layer(Call layer, const Names& names) {
  check_is_real_float(layer.a, names.a, names.op);
  TORCH_CHECK_VALUE(layer.b.dim() == 2, "warpgemm.", names.op, ": ", names.b, " has shape ", layer.b.sym_sizes(),
                    ", but must be a matrix");
  layer.out_dtype = layer.a.scalar_type();
  check(layer, names);
  return layer;
}

}  // namespace warpgemm::ops
