// Decodes and checks the calls with a packed weight.
#include "packed_calls.h"

#include "warpgemm/core/packing.h"

namespace warpgemm::ops {
namespace {

// Whatever the values, a sum of this many products of int8 fits int32.
constexpr std::int64_t kLongestIntegerSum = INT32_MAX / (128 * 128);

void check_metadata(const PackedWeight& weight, const c10::SymInt& rows, const c10::SymInt& columns, c10::Device device,
                    std::string_view op) {
  const Packing packing = packing_of(weight.scheme);
  if (packed::word_bytes(packing) == 0) {
    TORCH_CHECK_VALUE(weight.group == 0, "warpgemm.", op, ": this scheme has no groups, so group must be 0");
    check_alike(weight.metadata, "the weight's scale", {rows}, at::kFloat, device, op);
    return;
  }
  const bool is_sparse = packing == Packing::Sparse;
  TORCH_CHECK_VALUE(weight.group == 64 || (!is_sparse && (weight.group == 32 || weight.group == 128)), "warpgemm.", op,
                    ": a group of ", weight.group, " columns is not one of this format's");
  c10::SymDimVector sizes{(columns + weight.group - 1) / weight.group, packed::word_count(packing, rows)};
  if (is_sparse) sizes.emplace_back(packed::word_bytes(packing));
  check_alike(weight.metadata, "the weight's metadata", sizes, is_sparse ? at::kByte : at::kInt, device, op);
}

// `floats` is the dtype that sparse values must have.
void check(const PackedWeight& weight, const c10::SymInt& columns, at::ScalarType floats, c10::Device device,
           std::string_view op) {
  TORCH_CHECK_VALUE(weight.values.dim() == 2, "warpgemm.", op, ": weight has shape ", weight.values.sym_sizes(),
                    ", but must be a matrix");
  const c10::SymInt rows = weight.values.sym_size(0);
  const at::ScalarType dtype =
      std::array{floats, at::kChar, at::kByte, at::kChar, at::kFloat8_e4m3fn}.at(code_of(weight.scheme));
  check_alike(weight.values, "weight", {rows, packed::value_count(packing_of(weight.scheme), columns)}, dtype, device,
              op);
  check_metadata(weight, rows, columns, device, op);
}

void check_quantized_input(const PackedCall& packed, const Names& names) {
  const Tensor& a = packed.call.a;
  const Scheme scheme = packed.weight.scheme;
  TORCH_CHECK_TYPE(quantizes_input(scheme) && is_8_bit(a.scalar_type()) &&
                       (a.scalar_type() == at::kChar) == (scheme == Scheme::Int8),
                   "warpgemm.", names.op, ": ", names.a, " is ", dtype_name(a.scalar_type()), " and weight is ",
                   dtype_name(packed.weight.values.scalar_type()),
                   ", but both must be int8, or else weight float8_e4m3fn and ", names.a, " that or float8_e5m2");
  const at::ScalarType results = packed.call.out_dtype;
  TORCH_CHECK_TYPE(is_16_bit(results) || results == at::kFloat, "warpgemm.", names.op, ": out_dtype is ",
                   dtype_name(results), ", but must be float16, bfloat16 or float32");
  check_alike(packed.a_scale, "x_scale", QuantizeCall{.x = a}.scale_sizes(), at::kFloat, a.device(), names.op);
}

}  // namespace

void check(const PackedCall& packed, const Names& names) {
  const Tensor& a = packed.call.a;
  check_not_scalar(a, names.a, names.op);
  packed.a_scale.defined() ? check_quantized_input(packed, names) : check_is_real_float(a, names.a, names.op);
  check(packed.weight, a.sym_size(-1), a.scalar_type(), a.device(), names.op);
  TORCH_CHECK_VALUE(
      packed.weight.scheme != Scheme::Int8 || a.sym_size(-1).sym_le(kLongestIntegerSum).expect_true(__FILE__, __LINE__),
      "warpgemm.", names.op, ": ", names.a, " has ", a.sym_size(-1), " features, but int8 sums of more than ",
      kLongestIntegerSum, " could overflow");
  check_epilogue(packed.call, packed.results(), names);
}

PackedWeight PackedWeight::decode(const Tensor& values, const Tensor& metadata, std::int64_t scheme,
                                  std::int64_t group) {
  TORCH_CHECK_VALUE(scheme >= 0 && scheme <= code_of(Scheme::Float8), "warpgemm: scheme code ", scheme, " is unknown");
  return {.scheme = static_cast<Scheme>(scheme), .values = values, .metadata = metadata, .group = group};
}

PackedCall PackedCall::decode(const Tensor& a, const Tensor& values, const Tensor& metadata, std::int64_t scheme,
                              std::int64_t group, const OptionalTensor& a_scale, const OptionalTensor& c,
                              const OptionalTensor& bias, const OptionalTensor& residual, std::int64_t activation,
                              std::int64_t out_dtype, bool saves, std::int64_t arch, bool batch_invariant) {
  Call call{.a = a,
            .b = values,
            .c = c.value_or(Tensor()),
            .residual = residual.value_or(Tensor()),
            .bias = bias.value_or(Tensor()),
            .activation = decode_activation(activation),
            .out_dtype = decode_dtype(out_dtype),
            .request = decode_request(-1, arch, batch_invariant)};
  PackedCall packed{.call = std::move(call),
                    .weight = PackedWeight::decode(values, metadata, scheme, group),
                    .a_scale = a_scale.value_or(Tensor()),
                    .saves = saves};
  check(packed, {.op = "_packed"});
  return packed;
}

UnpackCall UnpackCall::decode(const Tensor& values, const Tensor& metadata, std::int64_t scheme, std::int64_t group,
                              c10::SymInt columns, std::int64_t dtype) {
  UnpackCall call{.weight = PackedWeight::decode(values, metadata, scheme, group),
                  .columns = std::move(columns),
                  .dtype = decode_dtype(dtype)};
  TORCH_CHECK_TYPE(is_real_float(call.dtype), "warpgemm._unpack: dtype is ", dtype_name(call.dtype),
                   ", but must be a float's");
  TORCH_CHECK_VALUE(call.columns.sym_ge(0).expect_true(__FILE__, __LINE__), "warpgemm._unpack: columns is negative");
  check(call.weight, call.columns, call.dtype, values.device(), "_unpack");
  return call;
}

c10::SymDimVector KeepCall::value_sizes() const {
  return {dense.sym_size(0), packed::value_count(Packing::Sparse, dense.sym_size(1))};
}

KeepCall KeepCall::decode(const Tensor& dense, const Tensor& metadata) {
  TORCH_CHECK_VALUE(dense.dim() == 2, "warpgemm._keep: dense must be a matrix");
  check_is_real_float(dense, "dense", "_keep");
  check_metadata({.metadata = metadata, .group = packed::kSparseGroup}, dense.sym_size(0), dense.sym_size(1),
                 dense.device(), "_keep");
  return {.dense = dense, .metadata = metadata};
}

c10::SymDimVector QuantizeCall::scale_sizes() const {
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.back() = 1;
  return sizes;
}

QuantizeCall QuantizeCall::decode(const Tensor& x, std::int64_t dtype) {
  QuantizeCall call{.x = x, .dtype = decode_dtype(dtype)};
  check_not_scalar(x, "x", "quantize_rows");
  check_is_real_float(x, "x", "quantize_rows");
  TORCH_CHECK_TYPE(is_8_bit(call.dtype), "warpgemm.quantize_rows: dtype is ", dtype_name(call.dtype),
                   ", but must be int8, float8_e4m3fn or float8_e5m2");
  return call;
}

}  // namespace warpgemm::ops
