// Instantiates the passes around the experts' products.
#include "kernels/passes.h"
#include "warpgemm/pass/routing.cuh"

namespace warpgemm::kernels {

cudaError_t launch(const pass::SortPairs& args, const kernel::Queue& queue) {
  return kernel::launch<pass::SortPairsKernel>(args, {.blocks = args.experts + 1}, queue);
}

cudaError_t launch(const pass::SumRows& args, const kernel::Queue& queue) {
  const Grid grid{.blocks = args.rows};
  return args.output.type == DataType::Float16 ? kernel::launch<pass::SumRowsKernel<Float16>>(args, grid, queue)
                                               : kernel::launch<pass::SumRowsKernel<BFloat16>>(args, grid, queue);
}

}  // namespace warpgemm::kernels
