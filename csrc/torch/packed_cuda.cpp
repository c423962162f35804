// The private ops on packed weights, on CUDA.
#include "cuda_ops.h"
#include "product.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

// Makes a weight the product's b. Metadata that the kernels cannot read in place is replaced by a copy.
void describe_weight(Gemm& gemm, PackedWeight& weight) {
  gemm.packing = packing_of(weight.scheme);
  gemm.group = static_cast<int>(weight.group);
  gemm.b = rows_of(weight.values).view(weight.values);
  if (weight.group == 0) {
    gemm.b_scale = Folding({}, 0).view(weight.metadata);
    return;
  }
  if (!weight.metadata.is_contiguous() ||
      reinterpret_cast<std::uintptr_t>(weight.metadata.const_data_ptr()) % kVectorBytes != 0)
    weight.metadata = weight.metadata.clone(at::MemoryFormat::Contiguous);
  gemm.metadata = {.data = const_cast<void*>(weight.metadata.const_data_ptr()),
                   .type = gemm.packing == Packing::Sparse ? DataType::Int64 : DataType::Int32,
                   .row_stride = weight.metadata.size(1),
                   .column_stride = 1};
}

// Of a dense weight's sizes. It raises past the limit, so it comes before any allocation.
Unpacking unpacking(std::int64_t rows, std::int64_t columns) {
  return {.gemm = {.n = checked_extent(rows, "columns"), .k = checked_extent(columns, "terms in each sum")}};
}

void launch(Unpacking problem, PackedWeight weight, Tensor dense, const Gpu& gpu) {
  describe_weight(problem.gemm, weight);
  problem.dense = rows_of(dense).view(dense);
  gpu.launch(problem);
}

Tensor unpack(const UnpackCall& call) {
  const Gpu gpu(call.weight.values);
  if (!gpu.has_code()) return reference::unpack(call);
  const Unpacking problem = unpacking(call.weight.values.size(0), call.columns.expect_int());
  Tensor dense = gpu.allocate({problem.gemm.n, problem.gemm.k}, call.dtype);
  launch(problem, call.weight, dense, gpu);
  return dense;
}

Tensor keep(const KeepCall& call) {
  const Gpu gpu(call.dense);
  if (!gpu.has_code()) return reference::keep(call);
  Unpacking problem = unpacking(call.dense.size(0), call.dense.size(1));
  problem.is_reversed = true;
  Tensor values = gpu.allocate(C10_AS_INTARRAYREF_SLOW(call.value_sizes()), call.dense.scalar_type());
  launch(problem, {.values = values, .metadata = call.metadata, .group = packed::kSparseGroup}, call.dense, gpu);
  return values;
}

TensorPair quantize_rows(const QuantizeCall& call) {
  const Gpu gpu(call.x);
  if (!gpu.has_code()) return reference::quantize_rows(call);
  const Extent extent = extent_of(call.x);
  Tensor x = call.x.scalar_type() == at::kDouble ? call.x.to(at::kFloat) : call.x;
  Tensor quantized = gpu.allocate(x.sizes(), call.dtype);
  Tensor scales = gpu.allocate(C10_AS_INTARRAYREF_SLOW(call.scale_sizes()), at::kFloat);
  const Folding folding = rows_of(x);
  gpu.launch(RowQuantization{.rows = extent.rows,
                             .columns = extent.columns,
                             .values = folding.view(x),
                             .quantized = folding.view(quantized),
                             .scales = folding.view(scales)});
  return {quantized, scales};
}

// Other dtypes have the weight unpacked first. An empty product has no scales to be known by.
bool has_kernels(const PackedCall& call) {
  const at::ScalarType results = call.results();
  const bool is_empty = call.call.a.numel() == 0 && call.call.a.size(-1) > 0;
  return !is_empty && call.call.b.size(0) > 0 &&
         (is_16_bit(results) || (results == at::kFloat && quantizes_input(call.weight.scheme)));
}

PackedCall with_quantized_input(PackedCall packed) {
  if (quantizes_input(packed.weight.scheme) && !packed.a_scale.defined())
    std::tie(packed.call.a, packed.a_scale) = quantize_rows({.x = packed.call.a, .dtype = packed.call.b.scalar_type()});
  return packed;
}

struct PackedProduct {
  PackedCall packed;
  Product product;

  explicit PackedProduct(const PackedCall& given) : packed(with_quantized_input(given)), product(packed.call) {
    describe_weight(product.gemm, packed.weight);
    product.gemm.a_scale = product.folding.view(packed.a_scale);
    product.gemm.scaled_type = given.results() == at::kHalf ? DataType::Float16 : DataType::BFloat16;
  }
};

TensorPair multiply(const PackedCall& call) {
  if (!has_kernels(call)) return reference::packed_product(call);
  PackedProduct own(call);
  Product& product = own.product;
  const TensorPair results(product.result(product.gemm.output, call.call.out_dtype),
                           product.result(product.gemm.preactivation, call.results(), call.saves));
  return product.launch() ? results : reference::packed_product(call);
}

}  // namespace

plan::Explanation explain_on_cuda(const PackedCall& call) {
  const std::string instead = "the weight is unpacked for a dense product, since ";
  if (!has_kernels(call)) {
    return {.reason = instead + (call.call.a.numel() == 0 || call.call.b.numel() == 0
                                     ? "this one is empty"
                                     : "no kernel multiplies it by " + dtype_name(call.results()))};
  }
  const PackedProduct own(call);
  plan::Explanation explanation = explain_on(own.product.gemm, call.call.request, own.product.gpu.machine());
  if (!explanation.kernel) explanation.reason = instead + explanation.reason.substr(explanation.reason.find(": ") + 2);
  return explanation;
}

TORCH_LIBRARY_IMPL(warpgemm, CUDA, library) {
  kPacked.implement<multiply>(library);
  kUnpack.implement<unpack>(library);
  kKeep.implement<keep>(library);
  kQuantizeRows.implement<quantize_rows>(library);
}

}  // namespace warpgemm::ops
