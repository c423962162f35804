// Instantiates the passes of sparse and quantized layers.
#include "kernels/passes.h"
#include "warpgemm/pass/permute.cuh"
#include "warpgemm/pass/quantize.cuh"
#include "warpgemm/pass/unpack.cuh"

namespace warpgemm::kernels {
namespace {

using kernel::Queue;

// For whole rows, it takes the fewest threads that hold one.
template <class Element, bool Gates>
cudaError_t quantize(const pass::RowQuantization& args, const Queue& queue) {
  using Short = pass::QuantizeRowsKernel<Element, Gates, kWarpSize>;
  using Middle = pass::QuantizeRowsKernel<Element, Gates, 128>;
  if (args.quantized.in_blocks) return pass::QuantizeBlocksKernel<Element, Gates>::launch(args, queue);
  if (args.columns <= Short::kHeldColumns) return Short::launch(args, queue);
  if (args.columns <= Middle::kHeldColumns) return Middle::launch(args, queue);
  // Two blocks share an SM's registers, and gating needs 72 a thread.
  return pass::QuantizeRowsKernel < Element, Gates, Gates ? 448 : 512 > ::launch(args, queue);
}

}  // namespace

cudaError_t launch(const pass::Unpacking& args, const Queue& queue) {
  return with_float_type(args.dense.type, [&]<class Element>(Element) {
    return args.weight.packing == Packing::Int4 ? pass::UnpackInt4Kernel<Element>::launch(args, queue)
                                                : pass::UnpackKernel<Element>::launch(args, queue);
  });
}

cudaError_t launch(const pass::RowQuantization& args, const Queue& queue) {
  switch (args.values.type) {
    case DataType::Float16:
      return args.up ? quantize<Float16, true>(args, queue) : quantize<Float16, false>(args, queue);
    case DataType::BFloat16:
      return args.up ? quantize<BFloat16, true>(args, queue) : quantize<BFloat16, false>(args, queue);
    default: return quantize<float, false>(args, queue);
  }
}

cudaError_t launch(const pass::ColumnPermutation& args, const Queue& queue) {
  using Short = pass::PermuteRowsKernel<128>;
  using Long = pass::PermuteRowsKernel<512>;
  constexpr int kFewRows = 4;
  if (args.rows > kFewRows && Short::takes(args)) return Short::launch(args, queue);
  if (args.rows > kFewRows && Long::takes(args)) return Long::launch(args, queue);
  return pass::PermuteVectorsKernel::launch(args, queue);
}

}  // namespace warpgemm::kernels
