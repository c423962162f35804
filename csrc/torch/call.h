// One product with its epilogue, in the normal form that every public op is reduced to, and the private ops that carry
// it.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "private_op.h"
#include "warpgemm/core/enums.h"
#include "warpgemm/plan/request.h"

namespace warpgemm::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// An enum as a private op takes it. `op_class` and `arch` are -1 where the planner chooses.
template <class Enum>
std::int64_t code_of(Enum value) {
  return static_cast<std::int64_t>(value);
}

template <class Enum>
std::int64_t code_of(std::optional<Enum> value) {
  return value ? code_of(*value) : -1;
}

Activation decode_activation(std::int64_t code);
at::ScalarType decode_dtype(std::int64_t code);
plan::Request decode_request(std::int64_t op_class, std::int64_t arch, bool batch_invariant);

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

// The way back through a Call's activation and bias. Its results have `dtype`; one that is not wanted is empty.
struct BackwardCall {
  Tensor incoming;       // [..., N]
  Tensor preactivation;  // of the same shape; absent without an activation
  Activation activation = Activation::None;
  at::ScalarType dtype = at::kFloat;
  bool wants_gradient = false, wants_bias_gradient = false, batch_invariant = false;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&incoming, &preactivation}; }

  static BackwardCall decode(const Tensor& incoming, const OptionalTensor& preactivation, std::int64_t activation,
                             std::int64_t dtype, bool wants_gradient, bool wants_bias_gradient, bool batch_invariant);
  [[nodiscard]] auto encode() const {
    return std::tuple(incoming, if_defined(preactivation), code_of(activation), code_of(dtype), wants_gradient,
                      wants_bias_gradient, batch_invariant);
  }
};

inline constexpr PrivateOp<Tensor, Call> kGemm("warpgemm::_gemm");
// Also returns the activation's argument, in the operands' dtype.
inline constexpr PrivateOp<TensorPair, Call> kGemmSaving("warpgemm::_gemm_saving");
// Also returns the sum of each row of a matrix `a`.
inline constexpr PrivateOp<TensorPair, Call> kGemmSumming("warpgemm::_gemm_summing");
inline constexpr PrivateOp<TensorPair, BackwardCall> kEpilogueBackward("warpgemm::_epilogue_backward");

// What the user called the op and its operands.
struct Names {
  std::string_view op, a = "a", b = "b", c = "c", bias = "bias";
};

// False for a symbolic value, so that a graph is not tied to it.
inline bool is_constant(const c10::Scalar& value, int constant) { return !value.isSymbolic() && value.equal(constant); }

// A size that depends on data is assumed to fit, and checked when the graph runs.
inline bool broadcasts(const c10::SymInt& size, const c10::SymInt& target) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1)) || size.sym_eq(target).expect_true(__FILE__, __LINE__);
}

inline bool sizes_agree(c10::SymIntArrayRef first, c10::SymIntArrayRef second) {
  return std::ranges::equal(first, second, [](const c10::SymInt& one, const c10::SymInt& other) {
    return one.sym_eq(other).expect_true(__FILE__, __LINE__);
  });
}

inline bool is_16_bit(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
inline bool is_real_float(at::ScalarType dtype) {
  return is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble;
}

// Of the output by default, and of what is added to it.
inline at::ScalarType result_dtype(at::ScalarType operands) { return operands == at::kChar ? at::kInt : operands; }

// As Python writes it.
std::string dtype_name(at::ScalarType dtype);

// These raise an error that names the argument at fault. Each private op checks its own arguments before it computes.
void check(const Call& call, const Names& names);
void check_epilogue(const Call& call, at::ScalarType results, const Names& names);
void check_device(const Tensor& tensor, std::string_view name, const Tensor& a, const Names& names);
void check_is_real_float(const Tensor& tensor, std::string_view name, std::string_view op);
void check_not_scalar(const Tensor& tensor, std::string_view name, std::string_view op);
void check_can_sum_rows(const Call& call);
void check_alike(const Tensor& tensor, std::string_view name, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                 c10::Device device, std::string_view op);
Activation parse_activation(std::optional<std::string_view> name, std::string_view op);
OpClass parse_op_class(std::int64_t code, std::string_view op);

}  // namespace warpgemm::ops
