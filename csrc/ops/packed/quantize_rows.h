// The op `_quantize_rows`: the rows of x in 8 bits, and their scales.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include <cfloat>

#include "ops/packed/gate.h"
#include "ops/packed/weight.h"

namespace warpgemm::ops {

// How the input of a layer is quantized. Its scales are [..., 1], or in blocks [blocks, ...], so that those of a tile
// lie together.
struct InputFormat {
  at::ScalarType dtype = at::kChar;
  bool in_blocks = false;

  static InputFormat decode(std::int64_t dtype, bool in_blocks) {
    const InputFormat format{.dtype = decode_dtype(dtype), .in_blocks = in_blocks};
    TORCH_CHECK_TYPE(is_8_bit(format.dtype), "warpgemm.quantize_rows: dtype is ", dtype_name(format.dtype),
                     ", but must be int8, float8_e4m3fn or float8_e5m2");
    return format;
  }

  [[nodiscard]] c10::SymDimVector scale_sizes(const Tensor& x) const {
    c10::SymDimVector sizes(x.sym_sizes().slice(0, x.dim() - 1));
    sizes.insert(in_blocks ? sizes.begin() : sizes.end(), in_blocks ? scaled_blocks(x.sym_size(-1)) : c10::SymInt(1));
    return sizes;
  }

  [[nodiscard]] TensorPair empty_like(const Tensor& x) const {
    return {empty_result(x, x.sym_sizes(), dtype), empty_result(x, scale_sizes(x), at::kFloat)};
  }

  // With a row for each row of x.
  [[nodiscard]] Tensor by_rows(const Tensor& scales) const { return in_blocks ? scales.movedim(0, -1) : scales; }

  // So that they broadcast to x.
  [[nodiscard]] Tensor of_elements(const Tensor& scales, const Tensor& x) const {
    if (!in_blocks) return scales;
    return by_rows(scales).repeat_interleave(packed::kScaledBlock, -1).narrow_symint(-1, 0, x.sym_size(-1));
  }

  // Allocates the results for a pass, which `described` then points to.
  [[nodiscard]] TensorPair allocate(const Gpu& gpu, const Tensor& x, pass::EightBits& described) const {
    const Extent extent = extent_of(x);
    Tensor values = gpu.allocate(x.sizes(), dtype);
    const Tensor scales = gpu.allocate(C10_AS_INTARRAYREF_SLOW(scale_sizes(x)), at::kFloat);
    described = {.values = rows_of(x).view(values),
                 .scales = {.data = scales.data_ptr(), .row_stride = 1, .column_stride = extent.rows},
                 .in_blocks = in_blocks};
    return {values, scales};
  }
};

// With `up`, it quantizes activation(x) * up.
struct QuantizeRows {
  static constexpr const char* kSchema =
      "_quantize_rows(Tensor x, int dtype, bool in_blocks=False, Tensor? up=None, int activation=0, "
      "bool batch_invariant=False) -> (Tensor, Tensor)";

  Tensor x;
  InputFormat format;
  Tensor up;
  Activation activation = Activation::None;
  bool batch_invariant = false;

  [[nodiscard]] std::array<const Tensor*, 0> tensors() const { return {}; }  // rounding has no gradient

  static QuantizeRows decode(const Tensor& x, std::int64_t dtype, bool in_blocks, const OptionalTensor& up,
                             std::int64_t activation, bool batch_invariant) {
    check_not_scalar(x, "x", "quantize_rows");
    check_is_real_float(x, "x", "quantize_rows");
    if (up) check_alike(*up, "up", x, "quantize_rows");
    return {.x = x,
            .format = InputFormat::decode(dtype, in_blocks),
            .up = up.value_or(Tensor()),
            .activation = decode_activation(activation),
            .batch_invariant = batch_invariant};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(x, code_of(format.dtype), format.in_blocks, if_defined(up), code_of(activation), batch_invariant);
  }

  [[nodiscard]] TensorPair meta() const { return format.empty_like(x); }

  [[nodiscard]] Tensor input() const {
    return up.defined() ? dispatch<Gate>(Gate{x, up, activation, batch_invariant}) : x;
  }

  // It divides by tensors: on a GPU, ATen would multiply by a number's reciprocal.
  [[nodiscard]] TensorPair reference() const {
    const Tensor wide = input().to(at::kFloat);
    const Tensor scales =
        (largest_magnitudes(wide) / wide.new_full({}, pass::largest_value(data_type(format.dtype)))).clamp_min(FLT_MIN);
    const Tensor scaled = wide / format.of_elements(scales, x);
    return {(format.dtype == at::kChar ? scaled.round().nan_to_num(0) : scaled).to(format.dtype).contiguous(),
            scales.contiguous()};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(x);
    const Extent extent = extent_of(x);
    if (!gpu.has_code() || extent.columns == 0) return reference();
    const bool gates = up.defined() && is_16_bit(x.scalar_type());
    Tensor values = gates ? x : input(), factors = gates ? up : Tensor();
    if (values.scalar_type() == at::kDouble) values = values.to(at::kFloat);
    const Folding rows = rows_of(x);
    pass::RowQuantization arguments{.rows = extent.rows,
                                    .columns = extent.columns,
                                    .values = rows.view(values),
                                    .up = rows.view(factors),
                                    .activation = activation};
    TensorPair results = format.allocate(gpu, x, arguments.quantized);
    gpu.launch_pass(arguments);
    return results;
  }

  // In the shape of the scales.
  [[nodiscard]] Tensor largest_magnitudes(const Tensor& wide) const {
    const c10::SymInt columns = x.sym_size(-1);
    if (columns == 0) return wide.new_zeros_symint(format.scale_sizes(x));
    if (!format.in_blocks) return wide.abs().amax(-1, /*keepdim=*/true);
    const c10::SymInt blocks = scaled_blocks(columns);
    const Tensor padded = at::constant_pad_nd_symint(wide.abs(), {0, blocks * packed::kScaledBlock - columns});
    return padded.unflatten_symint(-1, {blocks, packed::kScaledBlock}).amax(-1).movedim(-1, 0);
  }
};

inline Tensor dequantized(const Tensor& values, const Tensor& scales, InputFormat format, at::ScalarType dtype) {
  return (values.to(at::kFloat) * format.of_elements(scales, values)).to(dtype);
}

// The rows as a layer of that format reads them. The gradient passes straight through the rounding.
inline Tensor rounded_to(InputFormat format, const Tensor& rows) {
  const auto [values, scales] = dispatch<QuantizeRows>(QuantizeRows{.x = rows.detach(), .format = format});
  return dequantized(values, scales, format, rows.scalar_type()) + (rows - rows.detach());
}

inline InputFormat input_format(const PackedWeight& weight) {
  return {.dtype = weight.values.scalar_type(), .in_blocks = weight.scheme == Scheme::Float8Block};
}

}  // namespace warpgemm::ops
