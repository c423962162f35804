// The ops `_unpack` and `_keep`, which convert between a packed weight and a dense matrix.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "ops/common/op.h"
#include "ops/common/reference.h"
#include "ops/common/vectors.h"
#include "ops/packed/weight.h"

namespace warpgemm::ops {

// For each of a row's `count` kept values, its column.
inline Tensor kept_columns(const Tensor& metadata, const c10::SymInt& rows, const c10::SymInt& count) {
  const Tensor shifts = at::arange(0, 8, 2, metadata.options());
  const Tensor bytes = metadata.narrow_symint(1, 0, rows).transpose(0, 1);
  const Tensor indices = bytes.unsqueeze(-1).bitwise_right_shift(shifts).bitwise_and(3).flatten(1);
  return indices.narrow_symint(1, 0, count) +
         at::arange(count, metadata.options().dtype(at::kLong)).bitwise_and(-2) * 2;
}

// It raises past the limit on sizes, so it comes before any allocation.
inline pass::Unpacking unpacking_of(std::int64_t rows, std::int64_t columns) {
  return {.weight = {.n = checked_extent(rows, "columns"), .k = checked_extent(columns, "terms in each sum")}};
}

inline void launch_unpacking(pass::Unpacking arguments, PackedWeight weight, Tensor dense, const Gpu& gpu) {
  if (weight.scheme == Scheme::Int4Weight) weight.values = with_vector_rows(weight.values);
  arguments.scales = describe_weight(arguments.weight, weight);
  arguments.dense = rows_of(dense).view(dense);
  gpu.launch_pass(arguments);
}

// The dense weight, [N, columns].
struct Unpack {
  static constexpr const char* kSchema =
      "_unpack(Tensor values, Tensor metadata, int scheme, int group, SymInt columns, int dtype) -> Tensor";

  PackedWeight weight;
  c10::SymInt columns;
  at::ScalarType dtype = at::kFloat;

  [[nodiscard]] std::array<const Tensor*, 2> tensors() const { return {&weight.values, &weight.metadata}; }

  static Unpack decode(const Tensor& values, const Tensor& metadata, std::int64_t scheme, std::int64_t group,
                       c10::SymInt columns, std::int64_t dtype) {
    Unpack call{.weight = PackedWeight::decode(values, metadata, scheme, group),
                .columns = std::move(columns),
                .dtype = decode_dtype(dtype)};
    TORCH_CHECK_TYPE(is_real_float(call.dtype), "warpgemm._unpack: dtype is ", dtype_name(call.dtype),
                     ", but must be a float's");
    TORCH_CHECK_VALUE(call.columns.sym_ge(0).expect_true(__FILE__, __LINE__), "warpgemm._unpack: columns is negative");
    check_weight(call.weight, call.columns, call.dtype, values.device(), "_unpack");
    return call;
  }

  [[nodiscard]] auto encode() const { return std::tuple_cat(weight.encode(), std::tuple(columns, code_of(dtype))); }

  [[nodiscard]] Tensor meta() const { return empty_result(weight.values, {weight.values.sym_size(0), columns}, dtype); }

  [[nodiscard]] Tensor reference() const {
    const reference::NoAutocast no_autocast;
    if (packed::word_bytes(packing_of(weight.scheme)) == 0)
      return (weight.values.to(reference::accumulator_dtype(dtype)) * scales()).to(dtype).contiguous();
    const Tensor padded = weight.scheme == Scheme::Sparse ? padded_sparse() : padded_groups();
    return padded.narrow_symint(1, 0, columns).clone(at::MemoryFormat::Contiguous);
  }

  // Of each row, or of each element if they are in blocks.
  [[nodiscard]] Tensor scales() const {
    if (weight.group == 0) return weight.metadata.unsqueeze(1);
    const Tensor of_rows =
        weight.metadata.repeat_interleave(weight.group, 0).narrow_symint(0, 0, weight.values.sym_size(0));
    return of_rows.repeat_interleave(weight.group, 1).narrow_symint(1, 0, columns);
  }

  [[nodiscard]] Tensor padded_sparse() const {
    const c10::SymInt rows = weight.values.sym_size(0);
    const c10::SymInt count = weight.values.sym_size(1);
    return weight.values.new_zeros_symint({rows, count * 2})
        .scatter(1, kept_columns(weight.metadata, rows, count), weight.values);
  }

  [[nodiscard]] Tensor int4_numbers() const {
    const Tensor& bytes = weight.values;
    const Tensor pairs = at::stack({bytes.bitwise_and(15), bytes.bitwise_right_shift(4)}, -1);
    return pairs.reshape_symint({bytes.sym_size(0), bytes.sym_size(1) / 16, 8, 4}).mT().flatten(1);
  }

  [[nodiscard]] Tensor padded_groups() const {
    const Tensor numbers = weight.scheme == Scheme::Int4Weight ? int4_numbers() : weight.values;
    const c10::SymInt rows = numbers.sym_size(0);
    const auto of_columns = [&](const Tensor& of_groups) {
      return of_groups.narrow_symint(1, 0, rows)
          .t()
          .repeat_interleave(weight.group, 1)
          .narrow_symint(1, 0, numbers.sym_size(1));
    };
    const Tensor zero_points = weight.metadata.bitwise_and(packed::kZeroPointMask);
    const Tensor scales = (weight.metadata - zero_points).view(at::kFloat);
    return (numbers.to(dtype) - of_columns(zero_points.to(at::kChar).to(dtype))) * of_columns(scales.to(dtype));
  }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(weight.values);
    if (!gpu.has_code()) return reference();
    const pass::Unpacking arguments = unpacking_of(weight.values.size(0), columns.expect_int());
    Tensor dense = gpu.allocate({arguments.weight.n, arguments.weight.k}, dtype);
    launch_unpacking(arguments, weight, dense, gpu);
    return dense;
  }
};

// The values of a sparse weight, from the positions of a dense matrix that its metadata names.
struct Compress {
  static constexpr const char* kSchema = "_keep(Tensor dense, Tensor metadata) -> Tensor";

  Tensor dense, metadata;

  [[nodiscard]] std::array<const Tensor*, 1> tensors() const { return {&dense}; }
  [[nodiscard]] c10::SymDimVector value_sizes() const {
    return {dense.sym_size(0), packed::value_count(Packing::Sparse, dense.sym_size(1))};
  }

  static Compress decode(const Tensor& dense, const Tensor& metadata) {
    TORCH_CHECK_VALUE(dense.dim() == 2, "warpgemm._keep: dense must be a matrix");
    check_is_real_float(dense, "dense", "_keep");
    check_metadata({.metadata = metadata, .group = packed::kSparseGroup}, dense.sym_size(0), dense.sym_size(1),
                   dense.device(), "_keep");
    return {.dense = dense, .metadata = metadata};
  }

  [[nodiscard]] auto encode() const { return std::tuple(dense, metadata); }

  [[nodiscard]] Tensor meta() const { return dense.new_empty_symint(value_sizes()); }

  [[nodiscard]] Tensor reference() const {
    const c10::SymDimVector sizes = value_sizes();
    const Tensor padded = at::constant_pad_nd_symint(dense, {0, sizes[1] * 2 - dense.sym_size(1)});
    return padded.gather(1, kept_columns(metadata, sizes[0], sizes[1])).contiguous();
  }

  [[nodiscard]] Tensor cuda() const {
    const Gpu gpu(dense);
    if (!gpu.has_code()) return reference();
    pass::Unpacking arguments = unpacking_of(dense.size(0), dense.size(1));
    arguments.compresses = true;
    Tensor values = gpu.allocate(C10_AS_INTARRAYREF_SLOW(value_sizes()), dense.scalar_type());
    launch_unpacking(arguments, {.values = values, .metadata = metadata, .group = packed::kSparseGroup}, dense, gpu);
    return values;
  }
};

}  // namespace warpgemm::ops
