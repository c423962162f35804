// One product with its epilogue, in the normal form that every public op is reduced to, and the private ops that carry
// it through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "warpgemm/core/enums.h"
#include "warpgemm/plan/request.h"

namespace warpgemm::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;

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

  [[nodiscard]] c10::SymDimVector output_sizes() const;
  [[nodiscard]] std::array<const Tensor*, 5> tensors() const { return {&a, &b, &c, &bias, &residual}; }
};

// The way back through a Call's activation and bias. Its results have `dtype`; one that is not wanted is empty.
struct BackwardCall {
  Tensor incoming;       // [..., N]
  Tensor preactivation;  // of the same shape; absent without an activation
  Activation activation = Activation::None;
  at::ScalarType dtype = at::kFloat;
  bool wants_gradient = false, wants_bias_gradient = false;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&incoming, &preactivation}; }
};

// What the user called the op and its operands.
struct Names {
  std::string_view op, a, b, c;
};

// False for a symbolic value, so that a graph is not tied to it.
inline bool is_constant(const c10::Scalar& value, int constant) { return !value.isSymbolic() && value.equal(constant); }

// A size that depends on data is assumed to fit, and checked when the graph runs.
inline bool broadcasts(const c10::SymInt& size, const c10::SymInt& target) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1)) || size.sym_eq(target).expect_true(__FILE__, __LINE__);
}

inline bool is_16_bit(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
inline bool is_real_float(at::ScalarType dtype) {
  return is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble;
}

// Of the output by default, and of what is added to it.
inline at::ScalarType result_dtype(at::ScalarType operands) { return operands == at::kChar ? at::kInt : operands; }

// These raise an error that names the argument at fault. Each private op checks its own arguments before it computes.
void check(const Call& call, const Names& names);
void check(const BackwardCall& call);
Activation parse_activation(std::optional<std::string_view> name, std::string_view op);
OpClass parse_op_class(std::int64_t code, std::string_view op);

inline constexpr Names kPrivateNames{.op = "_gemm", .a = "a", .b = "b", .c = "c"};

// The private ops, through the dispatcher.
Tensor dispatch_gemm(const Call& call);
TensorPair dispatch_gemm_saving(const Call& call);  // also returns the activation's argument, in the operands' dtype
TensorPair dispatch_epilogue_backward(const BackwardCall& call);

// The private ops' arguments are tensors and numbers only, which every exporter and compiler can carry. `op_class` and
// `arch` are -1 where the planner chooses.
template <class Enum>
std::int64_t code_of(Enum value) {
  return static_cast<std::int64_t>(value);
}

template <class Enum>
std::int64_t code_of(std::optional<Enum> value) {
  return value ? code_of(*value) : -1;
}

plan::Request decode_request(std::int64_t op_class, std::int64_t arch);
Call decode(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
            const OptionalTensor& residual, const c10::Scalar& alpha, const c10::Scalar& beta, std::int64_t activation,
            std::int64_t out_dtype, std::int64_t op_class, std::int64_t arch);
BackwardCall decode(const Tensor& incoming, const OptionalTensor& preactivation, std::int64_t activation,
                    std::int64_t dtype, bool wants_gradient, bool wants_bias_gradient);

// Give a function of a Call, or of a BackwardCall, the signature of its op.
template <auto Function>
auto gemm_kernel(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
                 const OptionalTensor& residual, const c10::Scalar& alpha, const c10::Scalar& beta,
                 std::int64_t activation, std::int64_t out_dtype, std::int64_t op_class, std::int64_t arch) {
  return Function(decode(a, b, c, bias, residual, alpha, beta, activation, out_dtype, op_class, arch));
}

template <auto Function>
TensorPair backward_kernel(const Tensor& incoming, const OptionalTensor& preactivation, std::int64_t activation,
                           std::int64_t dtype, bool wants_gradient, bool wants_bias_gradient) {
  return Function(decode(incoming, preactivation, activation, dtype, wants_gradient, wants_bias_gradient));
}

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

}  // namespace warpgemm::ops
