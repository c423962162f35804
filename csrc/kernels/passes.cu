// Instantiates the passes of dense layers and of the loss.
#include "kernels/passes.h"
#include "warpgemm/pass/bias_activation_backward.cuh"
#include "warpgemm/pass/loss.cuh"
#include "warpgemm/pass/realign.cuh"
#include "warpgemm/pass/softmax_rows.cuh"

namespace warpgemm::kernels {
namespace {

using kernel::Queue;

auto with_kernel(const pass::BiasActivationBackward& args, auto use) {
  return with_float_type(args.type, [&]<class Element>(Element) {
    return args.grad_output.type == args.type ? use(pass::BiasActivationBackwardKernel<Element, Element>())
                                              : use(pass::BiasActivationBackwardKernel<Element, AccOf<Element>>());
  });
}

template <template <class> class Kernel>
cudaError_t launch_for_half(DataType type, const typename Kernel<Float16>::Params& args, const Queue& queue) {
  const Grid grid = Kernel<Float16>::grid(args);
  return type == DataType::Float16 ? kernel::launch<Kernel<Float16>>(args, grid, queue)
                                   : kernel::launch<Kernel<BFloat16>>(args, grid, queue);
}

}  // namespace

std::int64_t scratch_bytes(const pass::BiasActivationBackward& args) {
  return with_kernel(args, [&]<class Kernel>(Kernel) -> std::int64_t {
    return Kernel::scratch_size(args) * sizeof(typename Kernel::Acc);
  });
}

cudaError_t launch(const pass::BiasActivationBackward& args, void* scratch, const Queue& queue) {
  return with_kernel(args, [&]<class Kernel>(Kernel) {
    return Kernel::launch(args, static_cast<typename Kernel::Acc*>(scratch), queue);
  });
}

cudaError_t launch(const pass::GatherTokens& args, const Queue& queue) {
  return launch_for_half<pass::GatherTokensKernel>(args.x.type, args, queue);
}

cudaError_t launch(const pass::CombineRuns& args, const Queue& queue) {
  return kernel::launch<pass::CombineRunsKernel>(args, pass::CombineRunsKernel::grid(args), queue);
}

cudaError_t launch(const pass::SoftmaxRows& args, const Queue& queue) {
  return launch_for_half<pass::SoftmaxRowsKernel>(args.logits.type, args, queue);
}

cudaError_t launch(const pass::ScatterInputGradient& args, const Queue& queue) {
  return launch_for_half<pass::ScatterInputGradientKernel>(args.grad_x.type, args, queue);
}

cudaError_t launch(const pass::AddTargetRows& args, const Queue& queue) {
  return launch_for_half<pass::AddTargetRowsKernel>(args.x.type, args, queue);
}

cudaError_t launch(const pass::ScaleInPlace& args, const Queue& queue) {
  return launch_for_half<pass::ScaleInPlaceKernel>(args.values.type, args, queue);
}

cudaError_t realign(const Matrix& from, const Matrix& to, Extent extent, const Queue& queue) {
  switch (size_of(from.type)) {
    case 1: return pass::Realign<std::uint8_t>::launch(from, to, extent, queue);
    case 2: return pass::Realign<std::uint16_t>::launch(from, to, extent, queue);
    case 4: return pass::Realign<std::uint32_t>::launch(from, to, extent, queue);
    default: return pass::Realign<std::uint64_t>::launch(from, to, extent, queue);
  }
}

}  // namespace warpgemm::kernels
