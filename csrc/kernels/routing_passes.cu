// Instantiates the passes around the experts' products.
#include "kernels/passes.h"
#include "warpgemm/pass/routing.cuh"

namespace warpgemm::kernels {

cudaError_t launch(const pass::SortPairs& args, const kernel::Queue& queue) {
  return kernel::launch<pass::SortPairsKernel>(args, {.blocks = args.experts + 1}, queue);
}

cudaError_t launch(const pass::CopyToPairs& args, const kernel::Queue& queue) {
  return kernel::launch<pass::CopyToPairsKernel>(args, pass::TokenVectors::grid(args), queue);
}

cudaError_t launch(const pass::SumOverPairs& args, const kernel::Queue& queue) {
  const Grid grid = pass::TokenVectors::grid(args);
  const bool is_aligned = args.columns % pass::kVectorElements == 0 &&
                          has_vector_rows(args.of_pairs, {1, args.tokens * args.slots, args.columns});
  const auto launch_for = [&]<class Element>(Element) {
    if (!is_aligned) return kernel::launch<pass::SumOverPairsKernel<Element, 1>>(args, grid, queue);
    return args.slots <= 4 ? kernel::launch<pass::SumOverPairsKernel<Element, 2>>(args, grid, queue)
                           : kernel::launch<pass::SumOverPairsKernel<Element, 8>>(args, grid, queue);
  };
  return args.of_pairs.type == DataType::Float16 ? launch_for(Float16()) : launch_for(BFloat16());
}

}  // namespace warpgemm::kernels
