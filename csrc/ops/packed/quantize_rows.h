// The op `_quantize_rows`: the rows of x in 8 bits, and their scales, [..., 1].
#pragma once

#include <ATen/TensorOperators.h>

#include <cfloat>

#include "ops/common/gpu.h"
#include "ops/common/op.h"

namespace warpgemm::ops {

struct QuantizeRows {
  static constexpr const char* kSchema = "_quantize_rows(Tensor x, int dtype) -> (Tensor, Tensor)";

  Tensor x;
  at::ScalarType dtype = at::kChar;

  [[nodiscard]] std::array<const Tensor*, 0> tensors() const { return {}; }  // rounding has no gradient
  [[nodiscard]] c10::SymDimVector scale_sizes() const {
    c10::SymDimVector sizes(x.sym_sizes());
    sizes.back() = 1;
    return sizes;
  }

  static QuantizeRows decode(const Tensor& x, std::int64_t dtype) {
    QuantizeRows call{.x = x, .dtype = decode_dtype(dtype)};
    check_not_scalar(x, "x", "quantize_rows");
    check_is_real_float(x, "x", "quantize_rows");
    TORCH_CHECK_TYPE(is_8_bit(call.dtype), "warpgemm.quantize_rows: dtype is ", dtype_name(call.dtype),
                     ", but must be int8, float8_e4m3fn or float8_e5m2");
    return call;
  }

  [[nodiscard]] auto encode() const { return std::tuple(x, code_of(dtype)); }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(x, x.sym_sizes(), dtype), empty_result(x, scale_sizes(), at::kFloat)};
  }

  // It divides by tensors: on a GPU, ATen would multiply by a number's reciprocal.
  [[nodiscard]] TensorPair reference() const {
    const Tensor wide = x.to(at::kFloat);
    const Tensor largest =
        x.sym_size(-1) == 0 ? wide.new_zeros_symint(scale_sizes()) : wide.abs().amax(-1, /*keepdim=*/true);
    const Tensor scales = (largest / wide.new_full({}, pass::largest_value(data_type(dtype)))).clamp_min(FLT_MIN);
    const Tensor scaled = wide / scales;
    return {(dtype == at::kChar ? scaled.round().nan_to_num(0) : scaled).to(dtype).contiguous(), scales.contiguous()};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Gpu gpu(x);
    if (!gpu.has_code()) return reference();
    const Extent extent = extent_of(x);
    Tensor values = x.scalar_type() == at::kDouble ? x.to(at::kFloat) : x;
    Tensor quantized = gpu.allocate(x.sizes(), dtype);
    Tensor scales = gpu.allocate(C10_AS_INTARRAYREF_SLOW(scale_sizes()), at::kFloat);
    const Folding folding = rows_of(x);
    gpu.launch_pass(pass::RowQuantization{.rows = extent.rows,
                                          .columns = extent.columns,
                                          .values = folding.view(values),
                                          .quantized = folding.view(quantized),
                                          .scales = folding.view(scales)});
    return {quantized, scales};
  }
};

}  // namespace warpgemm::ops
