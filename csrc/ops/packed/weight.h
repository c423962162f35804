// A sparse or quantized weight, as tensors, and its checks.
#pragma once

#include "ops/common/folding.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::ops {

// Files and exported programs hold these values, so none is ever changed or reused.
enum class Scheme : std::uint8_t { Sparse, Int8Weight, Int4Weight, Int8, Float8, Float8Block, Int8GroupedWeight };

// Whether the input is multiplied in 8 bits too.
inline bool quantizes_input(Scheme scheme) {
  return scheme == Scheme::Int8 || scheme == Scheme::Float8 || scheme == Scheme::Float8Block;
}

inline c10::SymInt scaled_blocks(const c10::SymInt& size) {
  return (size + (packed::kScaledBlock - 1)) / packed::kScaledBlock;
}

inline Packing packing_of(Scheme scheme) {
  using enum Packing;
  return std::array{Sparse, Int8, Int4, None, None, Float8Blocks, Int8Groups}.at(code_of(scheme));
}

// A weight of N rows. core/packing.h describes the first four, and their sizes.
//
//                       values                  metadata
//   Sparse              floats                  uint8 [groups, padded N, 8]
//   Int4Weight          uint8                   int32 [groups, padded N]
//   Int8GroupedWeight   int8 [N, K]             the same
//   Float8Block         e4m3 [N, K]             float32 [blocks of N, blocks of K]
//   the others          int8 or e4m3 [N, K]     float32 [N]: each row's scale
struct PackedWeight {
  Scheme scheme = Scheme::Sparse;
  Tensor values, metadata;
  std::int64_t group = 0;  // the columns that a word of metadata describes; 0 where that is a scale for each row

  static PackedWeight decode(const Tensor& values, const Tensor& metadata, std::int64_t scheme, std::int64_t group) {
    TORCH_CHECK_VALUE(scheme >= 0 && scheme <= code_of(Scheme::Int8GroupedWeight), "warpgemm: scheme code ", scheme,
                      " is unknown");
    return {.scheme = static_cast<Scheme>(scheme), .values = values, .metadata = metadata, .group = group};
  }

  // A module keeps its fp8 values and its scales as integers of the same bits, which no cast of the module touches.
  static PackedWeight of_module(const Tensor& values, const Tensor& metadata, std::int64_t scheme, std::int64_t group) {
    PackedWeight weight = decode(values, metadata, scheme, group);
    const bool is_float8 = weight.scheme == Scheme::Float8 || weight.scheme == Scheme::Float8Block;
    if (is_float8 && values.scalar_type() == at::kByte) weight.values = values.view(at::kFloat8_e4m3fn);
    if (packed::word_bytes(packing_of(weight.scheme)) == 0 && metadata.scalar_type() == at::kInt)
      weight.metadata = metadata.view(at::kFloat);
    return weight;
  }

  [[nodiscard]] auto encode() const { return std::tuple(values, metadata, code_of(scheme), group); }
};

inline void check_features(const Tensor& x, const c10::SymInt& expected, std::string_view op) {
  TORCH_CHECK_TYPE(is_dense(x), "warpgemm.", op, ": x must be a dense tensor");
  check_not_scalar(x, "x", op);
  TORCH_CHECK_VALUE(x.sym_size(-1).sym_eq(expected).expect_true(__FILE__, __LINE__), "warpgemm.", op, ": x ",
                    x.sym_sizes(), " has ", x.sym_size(-1), " features, but weight expects ", expected);
}

inline void check_metadata(const PackedWeight& weight, const c10::SymInt& rows, const c10::SymInt& columns,
                           c10::Device device, std::string_view op) {
  const Packing packing = packing_of(weight.scheme);
  if (packing == Packing::Float8Blocks) {
    TORCH_CHECK_VALUE(weight.group == packed::kScaledBlock, "warpgemm.", op, ": this scheme's group must be ",
                      packed::kScaledBlock);
    check_alike(weight.metadata, "the weight's scale", {scaled_blocks(rows), scaled_blocks(columns)}, at::kFloat,
                device, op);
    return;
  }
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
inline void check_weight(const PackedWeight& weight, const c10::SymInt& columns, at::ScalarType floats,
                         c10::Device device, std::string_view op) {
  TORCH_CHECK_VALUE(weight.values.dim() == 2, "warpgemm.", op, ": weight has shape ", weight.values.sym_sizes(),
                    ", but must be a matrix");
  const c10::SymInt rows = weight.values.sym_size(0);
  const at::ScalarType dtype =
      std::array{floats, at::kChar, at::kByte, at::kChar, at::kFloat8_e4m3fn, at::kFloat8_e4m3fn, at::kChar}.at(
          code_of(weight.scheme));
  check_alike(weight.values, "weight", {rows, packed::value_count(packing_of(weight.scheme), columns)}, dtype, device,
              op);
  check_metadata(weight, rows, columns, device, op);
}

// Makes a weight the problem's b, and returns its scales if it has one for each row. Any of its tensors that the
// kernels cannot read in place is replaced by a copy.
inline Matrix describe_weight(Problem& problem, PackedWeight& weight) {
  problem.packing = packing_of(weight.scheme);
  problem.group = static_cast<int>(weight.group);
  problem.b = rows_of(weight.values).view(weight.values);
  if (weight.group == 0) return row_view(weight.metadata);
  if (problem.packing == Packing::Float8Blocks) {
    problem.metadata = matrix_of(weight.metadata);
    return {};
  }
  if (!weight.metadata.is_contiguous() ||
      reinterpret_cast<std::uintptr_t>(weight.metadata.const_data_ptr()) % kVectorBytes != 0)
    weight.metadata = weight.metadata.clone(at::MemoryFormat::Contiguous);
  problem.metadata = {.data = const_cast<void*>(weight.metadata.const_data_ptr()),
                      .type = problem.packing == Packing::Sparse ? DataType::Int64 : DataType::Int32,
                      .row_stride = weight.metadata.size(1),
                      .column_stride = 1};
  return {};
}

}  // namespace warpgemm::ops
