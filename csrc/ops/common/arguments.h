// Decodes and checks the arguments that many ops share. Each check raises an error that names the argument at fault.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "warpgemm/arch/tags.h"
#include "warpgemm/plan/request.h"

namespace warpgemm::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// As a matrix. `flatten` would do, but batched gradients have no rule for it.
inline Tensor as_rows(const Tensor& tensor) {
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : tensor.sym_sizes().slice(0, tensor.dim() - 1)) rows *= size;
  return tensor.reshape_symint({rows, tensor.sym_size(-1)});
}

// An enum as a private op takes it. `op_class` and `arch` are -1 where the planner chooses; an `arch` of 0 is
// plan::kAtenProducts.
template <class Enum>
std::int64_t code_of(Enum value) {
  return static_cast<std::int64_t>(value);
}

template <class Enum>
std::int64_t code_of(std::optional<Enum> value) {
  return value ? code_of(*value) : -1;
}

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

// These hold for unknown symbolic sizes only if they are known to, and add no guard on a size that merely passes
// through.
inline bool known_equal(const c10::SymInt& first, const c10::SymInt& second) {
  return TORCH_GUARD_OR_FALSE(first.sym_eq(second));
}

inline bool known_equal(c10::SymIntArrayRef first, c10::SymIntArrayRef second) {
  return std::ranges::equal(first, second, [](const auto& one, const auto& other) { return known_equal(one, other); });
}

inline bool is_16_bit(at::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
inline bool is_real_float(at::ScalarType dtype) {
  return is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble;
}

// Of the output by default, and of what is added to it.
inline at::ScalarType result_dtype(at::ScalarType operands) { return operands == at::kChar ? at::kInt : operands; }

inline bool is_8_bit(at::ScalarType dtype) {
  return dtype == at::kChar || dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

inline bool is_dense(const Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

// As Python writes it.
inline std::string dtype_name(at::ScalarType dtype) { return "torch." + std::string(c10::getDtypeNames(dtype).first); }

template <std::size_t Count>
std::string listed(const std::array<std::string_view, Count>& names, std::size_t first) {
  std::string text;
  for (std::size_t i = first; i < Count; ++i) text.append(i == first ? "" : ", ").append(names.at(i));
  return text;
}

inline Activation parse_activation(std::optional<std::string_view> name, std::string_view op) {
  if (!name) return Activation::None;
  const auto* found = std::find(std::next(kActivationNames.begin()), kActivationNames.end(), *name);
  TORCH_CHECK_VALUE(found != kActivationNames.end(), "warpgemm.", op, ": activation '", *name,
                    "' is unknown; use None or one of ", listed(kActivationNames, 1));
  return static_cast<Activation>(found - kActivationNames.begin());
}

inline OpClass parse_op_class(std::int64_t code, std::string_view op) {
  TORCH_CHECK_VALUE(code >= 0 && code < std::ssize(kOpClassNames), "warpgemm.", op, ": op_class ", code,
                    " is unknown; use None or an OpClass: ", listed(kOpClassNames, 0));
  return static_cast<OpClass>(code);
}

inline at::ScalarType decode_dtype(std::int64_t code) {
  TORCH_CHECK_VALUE(code >= 0 && code < static_cast<int>(at::ScalarType::Undefined), "warpgemm: dtype code ", code,
                    " is unknown");
  return static_cast<at::ScalarType>(code);
}

inline Activation decode_activation(std::int64_t code) {
  TORCH_CHECK_VALUE(code >= 0 && code < std::ssize(kActivationNames), "warpgemm: activation code ", code,
                    " is unknown");
  return static_cast<Activation>(code);
}

inline plan::Request decode_request(std::int64_t op_class, std::int64_t arch, bool batch_invariant) {
  plan::Request request{.batch_invariant = batch_invariant};
  if (op_class != -1) request.op_class = parse_op_class(op_class, "_gemm");
  if (arch != -1) {
    const auto is_it = [&](const arch::Features& features) { return features.capability() == arch; };
    TORCH_CHECK_VALUE(arch == code_of(plan::kAtenProducts) || std::ranges::any_of(arch::kArchitectures, is_it),
                      "warpgemm: arch ", arch, " is unknown");
    request.arch = static_cast<Arch>(arch);
  }
  return request;
}

inline void check_device(const Tensor& tensor, std::string_view name, const Tensor& other, std::string_view other_name,
                         std::string_view op) {
  TORCH_CHECK(tensor.device() == other.device(), "warpgemm.", op, ": ", name, " is on device ", tensor.device(),
              ", but ", other_name, " is on ", other.device());
}

inline void check_is_real_float(const Tensor& tensor, std::string_view name, std::string_view op) {
  TORCH_CHECK_TYPE(is_real_float(tensor.scalar_type()), "warpgemm.", op, ": ", name, " is ",
                   dtype_name(tensor.scalar_type()), ", but its dtype must be float16, bfloat16, float32 or float64");
}

inline void check_not_scalar(const Tensor& tensor, std::string_view name, std::string_view op) {
  TORCH_CHECK_VALUE(tensor.dim() >= 1, "warpgemm.", op, ": ", name, " must have at least one dimension");
}

inline void check_alike(const Tensor& tensor, std::string_view name, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                        c10::Device device, std::string_view op) {
  TORCH_CHECK_VALUE(tensor.defined(), "warpgemm.", op, ": ", name, " is missing");
  TORCH_CHECK_VALUE(sizes_agree(tensor.sym_sizes(), sizes), "warpgemm.", op, ": ", name, " has shape ",
                    tensor.sym_sizes(), ", but must have ", sizes);
  TORCH_CHECK_TYPE(tensor.scalar_type() == dtype, "warpgemm.", op, ": ", name, " is ", dtype_name(tensor.scalar_type()),
                   ", but must be ", dtype_name(dtype));
  TORCH_CHECK(tensor.device() == device, "warpgemm.", op, ": ", name, " is on device ", tensor.device(),
              ", but must be on ", device);
}

inline void check_alike(const Tensor& tensor, std::string_view name, const Tensor& other, std::string_view op) {
  check_alike(tensor, name, other.sym_sizes(), other.scalar_type(), other.device(), op);
}

// The tensor under the current autocast state; undefined if it is absent. The public ops call this themselves, since
// torch.func and `explain` reach them without passing the Autocast dispatch keys.
inline Tensor autocast(const OptionalTensor& tensor) {
  if (!tensor || !tensor->defined()) return {};
  const c10::DeviceType device = tensor->device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) return *tensor;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), *tensor, device);
}

}  // namespace warpgemm::ops
