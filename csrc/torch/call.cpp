// Decodes and checks a Call.
#include "call.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "warpgemm/arch/tags.h"

namespace warpgemm::ops {
namespace {

// These hold for unknown symbolic sizes only if they are known to, and add no guard on a size that merely passes
// through.
bool equal(const c10::SymInt& first, const c10::SymInt& second) { return TORCH_GUARD_OR_FALSE(first.sym_eq(second)); }

bool equal(c10::SymIntArrayRef first, c10::SymIntArrayRef second) {
  return std::ranges::equal(first, second, [](const auto& one, const auto& other) { return equal(one, other); });
}

template <std::size_t Count>
std::string listed(const std::array<std::string_view, Count>& names, std::size_t first) {
  std::string text;
  for (std::size_t i = first; i < Count; ++i) text.append(i == first ? "" : ", ").append(names.at(i));
  return text;
}

// fp32 may stand beside 16-bit operands where a value enters or leaves the epilogue.
void check_dtype(at::ScalarType dtype, std::string_view name, at::ScalarType expected, bool allows_fp32,
                 const Call& call, const Names& names) {
  const bool or_fp32 = allows_fp32 && is_16_bit(expected);
  TORCH_CHECK_TYPE(dtype == expected || (or_fp32 && dtype == at::kFloat), "warpgemm.", names.op, ": ", name, " is ",
                   dtype_name(dtype), ", but must have the dtype of ",
                   expected == call.a.scalar_type() ? names.a : "the results", ", ", dtype_name(expected),
                   or_fp32 ? ", or be torch.float32" : "");
}

void check_integer_epilogue(const Call& call, const Names& names) {
  TORCH_CHECK_VALUE(call.activation == Activation::None, "warpgemm.", names.op, ": activation must be None for int8");
  for (const c10::Scalar* factor : {&call.alpha, &call.beta}) {
    const double value = factor->toDouble();
    TORCH_CHECK_VALUE(value == std::trunc(value) && std::abs(value) <= INT32_MAX, "warpgemm.", names.op,
                      ": for int8, alpha and beta must be whole numbers within int32, not ", value);
  }
}

void check_beside_a(const Tensor& tensor, std::string_view name, at::ScalarType expected, bool allows_fp32,
                    const Call& call, const Names& names) {
  if (!tensor.defined()) return;
  check_device(tensor, name, call.a, names);
  check_dtype(tensor.scalar_type(), name, expected, allows_fp32, call, names);
}

void check_broadcasts(const Tensor& tensor, std::string_view name, c10::SymIntArrayRef sizes, std::string_view op) {
  const c10::SymIntArrayRef own = tensor.sym_sizes();
  TORCH_CHECK_VALUE(
      own.size() <= sizes.size() && std::ranges::equal(own, sizes.slice(sizes.size() - own.size()), broadcasts),
      "warpgemm.", op, ": ", name, " has shape ", own, ", which does not broadcast to the output's ", sizes);
}

void check_shapes(const Call& call, const Names& names) {
  const c10::SymIntArrayRef a = call.a.sym_sizes();
  const c10::SymIntArrayRef b = call.b.sym_sizes();
  const std::size_t batch_dimensions = std::max<std::size_t>(b.size(), 2) - 2;
  const bool batches_agree = b.size() == 2 || (b.size() > 2 && a.size() == b.size() &&
                                               equal(a.slice(0, batch_dimensions), b.slice(0, batch_dimensions)));
  TORCH_CHECK_VALUE(!a.empty() && batches_agree, "warpgemm.", names.op, ": ", names.b, " ", b,
                    " must be a matrix, or have the batch dimensions of ", names.a, " ", a);
  TORCH_CHECK_VALUE(a.back().sym_eq(b.back()).expect_true(__FILE__, __LINE__), "warpgemm.", names.op, ": ", names.a,
                    " ", a, " has ", a.back(), " features, but ", names.b, " ", b, " expects ", b.back());
}

}  // namespace

c10::SymDimVector Call::output_sizes() const {
  c10::SymDimVector sizes(a.sym_sizes().begin(), a.sym_sizes().end());
  sizes.back() = b.sym_size(-2);
  return sizes;
}

void check(const Call& call, const Names& names) {
  const bool is_int8 = call.a.scalar_type() == at::kChar;
  TORCH_CHECK_TYPE(is_real_float(call.a.scalar_type()) || call.a.is_complex() || is_int8, "warpgemm.", names.op, ": ",
                   names.a, " is ", dtype_name(call.a.scalar_type()),
                   ", but its dtype must be float16, bfloat16, float32, ", "float64, int8 or complex");
  check_beside_a(call.b, names.b, call.a.scalar_type(), false, call, names);
  TORCH_CHECK_TYPE(call.a.is_complex() || !(call.alpha.isComplex() || call.beta.isComplex()), "warpgemm.", names.op,
                   ": alpha and beta must be real, since ", names.a, " is");
  TORCH_CHECK_VALUE(!(call.a.is_complex() && call.a.is_cuda() && (call.request.op_class || call.request.arch)),
                    "warpgemm.", names.op,
                    ": no op_class multiplies complex dtypes; leave it as None, outside use_arch, and ATen runs");
  if (is_int8) check_integer_epilogue(call, names);
  check_shapes(call, names);
  check_epilogue(call, result_dtype(call.a.scalar_type()), names);
}

void check_epilogue(const Call& call, at::ScalarType results, const Names& names) {
  check_beside_a(call.bias, names.bias, results, false, call, names);
  check_beside_a(call.c, names.c, results, true, call, names);
  check_beside_a(call.residual, "residual", results, true, call, names);
  check_dtype(call.out_dtype, "out_dtype", results, true, call, names);

  const c10::SymInt columns = call.b.sym_size(-2);
  TORCH_CHECK_VALUE(!call.bias.defined() || equal(call.bias.sym_sizes(), {columns}), "warpgemm.", names.op, ": ",
                    names.bias, " has shape ", call.bias.sym_sizes(), ", but must be a vector of the output's ",
                    columns, " columns");
  if (call.c.defined()) check_broadcasts(call.c, names.c, call.output_sizes(), names.op);
  if (call.residual.defined()) check_broadcasts(call.residual, "residual", call.output_sizes(), names.op);
}

void check_device(const Tensor& tensor, std::string_view name, const Tensor& a, const Names& names) {
  TORCH_CHECK(tensor.device() == a.device(), "warpgemm.", names.op, ": ", name, " is on device ", tensor.device(),
              ", but ", names.a, " is on ", a.device());
}

void check_is_real_float(const Tensor& tensor, std::string_view name, std::string_view op) {
  TORCH_CHECK_TYPE(is_real_float(tensor.scalar_type()), "warpgemm.", op, ": ", name, " is ",
                   dtype_name(tensor.scalar_type()), ", but its dtype must be float16, bfloat16, float32 or float64");
}

void check_not_scalar(const Tensor& tensor, std::string_view name, std::string_view op) {
  TORCH_CHECK_VALUE(tensor.dim() >= 1, "warpgemm.", op, ": ", name, " must have at least one dimension");
}

void check_can_sum_rows(const Call& call) {
  TORCH_CHECK_VALUE(call.a.dim() == 2 && is_real_float(call.a.scalar_type()),
                    "warpgemm._gemm_summing: a must be a matrix of real floats");
}

void check_alike(const Tensor& tensor, std::string_view name, c10::SymIntArrayRef sizes, at::ScalarType dtype,
                 c10::Device device, std::string_view op) {
  TORCH_CHECK_VALUE(tensor.defined(), "warpgemm.", op, ": ", name, " is missing");
  TORCH_CHECK_VALUE(sizes_agree(tensor.sym_sizes(), sizes), "warpgemm.", op, ": ", name, " has shape ",
                    tensor.sym_sizes(), ", but must have ", sizes);
  TORCH_CHECK_TYPE(tensor.scalar_type() == dtype, "warpgemm.", op, ": ", name, " is ", dtype_name(tensor.scalar_type()),
                   ", but must be ", dtype_name(dtype));
  TORCH_CHECK(tensor.device() == device, "warpgemm.", op, ": ", name, " is on device ", tensor.device(),
              ", but must be on ", device);
}

std::string dtype_name(at::ScalarType dtype) { return "torch." + std::string(c10::getDtypeNames(dtype).first); }

Activation parse_activation(std::optional<std::string_view> name, std::string_view op) {
  if (!name) return Activation::None;
  const auto* found = std::find(std::next(kActivationNames.begin()), kActivationNames.end(), *name);
  TORCH_CHECK_VALUE(found != kActivationNames.end(), "warpgemm.", op, ": activation '", *name,
                    "' is unknown; use None or one of ", listed(kActivationNames, 1));
  return static_cast<Activation>(found - kActivationNames.begin());
}

OpClass parse_op_class(std::int64_t code, std::string_view op) {
  TORCH_CHECK_VALUE(code >= 0 && code < std::ssize(kOpClassNames), "warpgemm.", op, ": op_class ", code,
                    " is unknown; use None or an OpClass: ", listed(kOpClassNames, 0));
  return static_cast<OpClass>(code);
}

at::ScalarType decode_dtype(std::int64_t code) {
  TORCH_CHECK_VALUE(code >= 0 && code < static_cast<int>(at::ScalarType::Undefined), "warpgemm: dtype code ", code,
                    " is unknown");
  return static_cast<at::ScalarType>(code);
}

Activation decode_activation(std::int64_t code) {
  TORCH_CHECK_VALUE(code >= 0 && code < std::ssize(kActivationNames), "warpgemm: activation code ", code,
                    " is unknown");
  return static_cast<Activation>(code);
}

plan::Request decode_request(std::int64_t op_class, std::int64_t arch, bool batch_invariant) {
  plan::Request request{.batch_invariant = batch_invariant};
  if (op_class != -1) request.op_class = parse_op_class(op_class, "_gemm");
  if (arch != -1) {
    const auto is_it = [&](const arch::Features& features) { return features.capability() == arch; };
    TORCH_CHECK_VALUE(std::ranges::any_of(arch::kArchitectures, is_it), "warpgemm: arch ", arch, " is unknown");
    request.arch = static_cast<Arch>(arch);
  }
  return request;
}

Call Call::decode(const Tensor& a, const Tensor& b, const OptionalTensor& c, const OptionalTensor& bias,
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

BackwardCall BackwardCall::decode(const Tensor& incoming, const OptionalTensor& preactivation, std::int64_t activation,
                                  std::int64_t dtype, bool wants_gradient, bool wants_bias_gradient,
                                  bool batch_invariant) {
  BackwardCall call{.incoming = incoming,
                    .preactivation = preactivation.value_or(Tensor()),
                    .activation = decode_activation(activation),
                    .dtype = decode_dtype(dtype),
                    .wants_gradient = wants_gradient,
                    .wants_bias_gradient = wants_bias_gradient,
                    .batch_invariant = batch_invariant};
  const std::string_view op = "_epilogue_backward";
  const at::ScalarType given = incoming.scalar_type();
  TORCH_CHECK_TYPE(is_real_float(call.dtype) && (given == call.dtype || (given == at::kFloat && is_16_bit(call.dtype))),
                   "warpgemm.", op, ": incoming is ", dtype_name(given), ", and cannot give gradients of dtype ",
                   dtype_name(call.dtype));
  check_not_scalar(incoming, "incoming", op);
  if (call.activation != Activation::None) {
    check_alike(call.preactivation, "preactivation", incoming.sym_sizes(), call.dtype, incoming.device(), op);
  }
  return call;
}

}  // namespace warpgemm::ops
