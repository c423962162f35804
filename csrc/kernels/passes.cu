// Instantiates the kernels that do not multiply.
#include "kernels/passes.h"
#include "warpgemm/epilogue/activation_backward.h"
#include "warpgemm/epilogue/gated.h"
#include "warpgemm/epilogue/logits.h"
#include "warpgemm/pass/bias_activation_backward.cuh"
#include "warpgemm/pass/epilogue.cuh"
#include "warpgemm/pass/loss.cuh"
#include "warpgemm/pass/realign.cuh"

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

// Whether the pass of this epilogue reads its accumulator already rounded to the type of the results.
template <class Epilogue>
constexpr bool kReadsRounded = false;
template <bool IsGated>
constexpr bool kReadsRounded<epilogue::ActivationBackward<IsGated>> = true;
template <>
constexpr bool kReadsRounded<epilogue::Rescale> = true;

}  // namespace

template <class Epilogue>
cudaError_t launch(const pass::StoredAccumulator& acc, const Epilogue& epilogue, DataType results, const Queue& queue) {
  return with_float_type(results, [&]<class Element>(Element) {
    using Stored = std::conditional_t<kReadsRounded<Epilogue>, Element, AccOf<Element>>;
    if constexpr (std::is_same_v<Epilogue, epilogue::Gated> && sizeof(Element) == 2) {  // packed layers' are rounded
      if (acc.first.type == results)
        return pass::EpiloguePass<Element, Element, Epilogue>::launch(acc, epilogue, queue);
    }
    return pass::EpiloguePass<Element, Stored, Epilogue>::launch(acc, epilogue, queue);
  });
}

template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Store&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Linear<>&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Rescale&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::Gated&, DataType, const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::ActivationBackward<false>&, DataType,
                            const Queue&);
template cudaError_t launch(const pass::StoredAccumulator&, const epilogue::ActivationBackward<true>&, DataType,
                            const Queue&);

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
