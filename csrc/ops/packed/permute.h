// The op `_permute`: x[..., order], for a weight whose columns were quantized in another order than the model's.
#pragma once

#include "ops/common/gpu.h"
#include "ops/common/op.h"
#include "ops/packed/weight.h"

namespace warpgemm::ops {

// `orders` has a row for each group of x's rows. `ends` are those groups', unless there is only one.
inline Tensor launch_permutation(const Gpu& gpu, Tensor x, const Tensor& orders, const Tensor& ends = {}) {
  const Extent extent = extent_of(x);
  const Folding rows = rows_of(x);
  Tensor output = gpu.allocate(x.sizes(), x.scalar_type());
  gpu.launch_pass(pass::ColumnPermutation{.rows = extent.rows,
                                          .columns = extent.columns,
                                          .input = rows.view(x),
                                          .output = rows.view(output),
                                          .orders = matrix_of(orders),
                                          .groups = static_cast<int>(orders.size(0)),
                                          .ends = ends.defined() ? ends.const_data_ptr<int>() : nullptr});
  return output;
}

// As ATen's indices. As in the kernels, a damaged order reads nothing outside a row.
inline Tensor as_indices(const Tensor& orders) { return orders.to(at::kLong).remainder(orders.sym_size(1)); }

struct Permute {
  static constexpr const char* kSchema = "_permute(Tensor x, Tensor order) -> Tensor";

  Tensor x, order;  // [..., K], and int32 [1, K]

  [[nodiscard]] std::array<const Tensor*, 1> tensors() const { return {&x}; }

  static Permute decode(const Tensor& x, const Tensor& order) {
    check_not_scalar(order, "the weight's order", "linear");
    check_features(x, order.sym_size(-1), "linear");
    check_is_real_float(x, "x", "linear");
    check_alike(order, "the weight's order", {1, x.sym_size(-1)}, at::kInt, x.device(), "linear");
    return {.x = x, .order = order};
  }

  [[nodiscard]] auto encode() const { return std::tuple(x, order); }
  [[nodiscard]] Tensor meta() const { return x.new_empty_symint(x.sym_sizes()); }
  [[nodiscard]] Tensor reference() const { return x.index_select(-1, as_indices(order)[0]).contiguous(); }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(x);
    return gpu.has_code() && is_16_bit(x.scalar_type()) ? launch_permutation(gpu, x, order) : reference();
  }
};

}  // namespace warpgemm::ops
