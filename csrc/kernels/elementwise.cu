// Instantiates the kernels that do not multiply.
#include "kernels/table.h"
#include "warpgemm/kernel/epilogue_gradient.cuh"
#include "warpgemm/kernel/realign.cuh"

namespace warpgemm::kernels {
namespace {

template <class Element>
cudaError_t launch_as(const EpilogueGradient& problem, float* scratch, const kernel::Queue& queue) {
  return problem.incoming.type == DataType::Float32
             ? kernel::EpilogueGradientKernel<Element, float>::launch(problem, scratch, queue)
             : kernel::EpilogueGradientKernel<Element, Element>::launch(problem, scratch, queue);
}

}  // namespace

std::int64_t scratch_size(const EpilogueGradient& problem) {
  return kernel::EpilogueGradientKernel<Float16, float>::scratch_size(problem);  // the same for every type
}

cudaError_t launch(const EpilogueGradient& problem, float* scratch, const kernel::Queue& queue) {
  return problem.type == DataType::Float16 ? launch_as<Float16>(problem, scratch, queue)
                                           : launch_as<BFloat16>(problem, scratch, queue);
}

cudaError_t realign(const Matrix& from, const Matrix& to, Extent extent, const kernel::Queue& queue) {
  return kernel::Realign::launch(from, to, extent, queue);
}

}  // namespace warpgemm::kernels
