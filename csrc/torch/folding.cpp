// Merges dimensions by their strides, and copies only a tensor whose strides allow no merging.
#include "folding.h"

#include <c10/util/accumulate.h>

namespace warpgemm::ops {
namespace {

// A batch of matrices shorter than a tile would leave most of each tile empty: a copy that merges them costs less.
constexpr std::int64_t kFewestRowsOfBatch = 128;

c10::IntArrayRef leading_sizes(const Tensor& tensor) { return tensor.sizes().slice(0, tensor.dim() - 1); }

// The stride of a dimension that is counted back from the last; zero where the tensor is broadcast along it.
std::int64_t broadcast_stride(const Tensor& tensor, std::int64_t from_last) {
  const std::int64_t dimension = tensor.dim() - 1 - from_last;
  return dimension < 0 || tensor.size(dimension) == 1 ? 0 : tensor.stride(dimension);
}

}  // namespace

DataType data_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return DataType::Float16;
    case at::kBFloat16: return DataType::BFloat16;
    case at::kFloat: return DataType::Float32;
    case at::kDouble: return DataType::Float64;
    case at::kByte:  // pairs of int4
    case at::kChar: return DataType::Int8;
    case at::kInt: return DataType::Int32;
    case at::kFloat8_e4m3fn: return DataType::Float8E4M3;
    case at::kFloat8_e5m2: return DataType::Float8E5M2;
    default: TORCH_CHECK_TYPE(false, "warpgemm: no kernel takes a tensor of ", dtype_name(dtype));
  }
}

int checked_extent(std::int64_t size, std::string_view name) {
  TORCH_CHECK_VALUE(size <= kMaxExtent, "warpgemm: the product has ", size, " ", name, ", but the limit is ",
                    kMaxExtent);
  return static_cast<int>(size);
}

Folding Folding::choose(const Call& call) {
  const c10::IntArrayRef leading = leading_sizes(call.a);
  if (call.b.dim() > 2) return {leading, leading.size() - 1};
  for (std::size_t split = 0; split < leading.size(); ++split) {
    if (split > 0 && c10::multiply_integers(leading.slice(split)) < kFewestRowsOfBatch) break;
    Folding folding(leading, split);
    if (folding.merges(call.a) && folding.merges(call.c) && folding.merges(call.residual)) return folding;
  }
  return {leading, 0};
}

int Folding::batch() const {
  return checked_extent(c10::multiply_integers(c10::IntArrayRef(leading_).slice(0, split_)), "matrices in its batch");
}

int Folding::rows() const {
  return checked_extent(c10::multiply_integers(c10::IntArrayRef(leading_).slice(split_)), "rows");
}

std::optional<std::int64_t> Folding::merged_stride(const Tensor& tensor, std::size_t first, std::size_t last) const {
  std::int64_t stride = 0;
  std::int64_t count = 1;
  for (std::size_t dimension = last; dimension-- > first;) {
    if (leading_[dimension] <= 1) continue;
    const std::int64_t own = broadcast_stride(tensor, static_cast<std::int64_t>(leading_.size() - dimension));
    if (count == 1) stride = own;
    if (own != stride * count) return std::nullopt;
    count *= leading_[dimension];
  }
  return stride;
}

bool Folding::merges(const Tensor& tensor) const {
  return !tensor.defined() || (merged_stride(tensor, 0, split_) && merged_stride(tensor, split_, leading_.size()));
}

Matrix Folding::view(Tensor& tensor) const {
  if (!tensor.defined()) return {};
  if (!merges(tensor)) {
    c10::DimVector sizes = leading_;
    sizes.push_back(tensor.size(-1));
    tensor = tensor.expand(sizes).contiguous();
  }
  // Inputs are only read; asking for a mutable pointer would copy a tensor that is shared copy-on-write.
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .type = data_type(tensor.scalar_type()),
          .batch_stride = merged_stride(tensor, 0, split_).value_or(0),
          .row_stride = merged_stride(tensor, split_, leading_.size()).value_or(0),
          .column_stride = broadcast_stride(tensor, 0)};
}

// As in BLAS, a term whose factor is zero is not read, so NaN in it has no effect.
Gemm describe(Call& call, const Folding& folding) {
  const c10::IntArrayRef b_leading = leading_sizes(call.b);
  return {.batch = folding.batch(),
          .m = folding.rows(),
          .n = checked_extent(call.b.size(-2), "columns"),
          .k = is_constant(call.alpha, 0) ? 0 : checked_extent(call.a.size(-1), "terms in each sum"),
          .a = folding.view(call.a),
          .b = Folding(b_leading, b_leading.size() - 1).view(call.b),
          .c = is_constant(call.beta, 0) ? Matrix() : folding.view(call.c),
          .residual = folding.view(call.residual),
          .bias = Folding({}, 0).view(call.bias),
          .alpha = call.alpha.toDouble(),
          .beta = call.beta.toDouble(),
          .activation = call.activation};
}

}  // namespace warpgemm::ops
