// The op `_rescale`: a tensor times a number on the device. ATen would first round that number to the tensor's dtype.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/common/gpu.h"
#include "ops/common/op.h"
#include "ops/common/reference.h"
#include "warpgemm/epilogue/logits.h"

namespace warpgemm::ops {

struct Rescale {
  static constexpr const char* kSchema = "_rescale(Tensor values, Tensor factor) -> Tensor";

  Tensor values, factor;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&values, &factor}; }

  static Rescale decode(const Tensor& values, const Tensor& factor) {
    check_is_real_float(values, "values", "_rescale");
    check_not_scalar(values, "values", "_rescale");
    check_alike(factor, "factor", {}, reference::accumulator_dtype(values.scalar_type()), values.device(), "_rescale");
    return {.values = values, .factor = factor};
  }

  [[nodiscard]] auto encode() const { return std::tuple(values, factor); }
  [[nodiscard]] Tensor meta() const { return empty_result(values, values.sym_sizes(), values.scalar_type()); }

  [[nodiscard]] Tensor reference() const {
    return reference::rounded(values.to(factor.scalar_type()) * factor, values.scalar_type());
  }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(values);
    if (!gpu.has_code()) return reference();
    const Extent extent = extent_of(values);
    Tensor folded = values;
    Tensor output = gpu.allocate(values.sizes(), values.scalar_type());
    gpu.launch_pass(pass::StoredAccumulator{.extent = extent, .first = rows_of(values).view(folded)},
                    epilogue::Rescale{.factor = column_of(factor.view(1)), .output = matrix_of(output)},
                    data_type(values.scalar_type()));
    return output;
  }

  // For `values` that nothing will read again. It is no op, so it declines whatever a tracer or a mode may be watching.
  [[nodiscard]] bool try_in_place() const {
    if (at::areAnyTensorSubclassLike({values, factor}) || !values.is_cuda() || !factor.is_cuda()) return false;
    if (!is_16_bit(values.scalar_type()) || !values.is_contiguous() || values.dim() < 2) return false;
    const Gpu gpu(values);
    if (!gpu.has_code()) return false;
    gpu.launch_pass(pass::ScaleInPlace{
        .values = matrix_of(values), .extent = extent_of(values), .factor = factor.const_data_ptr<float>()});
    return true;
  }
};

}  // namespace warpgemm::ops
