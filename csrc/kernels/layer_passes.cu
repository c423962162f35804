// Instantiates the passes of a transformer layer: its norms, and those over attention's heads.
#include "kernels/passes.h"
#include "warpgemm/pass/heads.cuh"
#include "warpgemm/pass/norm.cuh"

namespace warpgemm::kernels {
namespace {

using kernel::Queue;

// Calls `use` with a value of each of the two types, which are fp32 or one 16-bit type.
cudaError_t with_norm_types(DataType input, DataType output, auto use) {
  const auto with_half = [&](auto half) {
    if (input == output) return use(half, half);
    return input == DataType::Float32 ? use(float(), half) : use(half, float());
  };
  const DataType narrow = input == DataType::Float32 ? output : input;
  if (narrow == DataType::Float32) return use(float(), float());
  return narrow == DataType::Float16 ? with_half(Float16()) : with_half(BFloat16());
}

}  // namespace

cudaError_t launch(const pass::Norm& args, const Queue& queue) {
  const bool has_wide_weight = (args.bias ? args.bias : args.formula.weight).type == DataType::Float32;
  return with_norm_types(args.x.type, args.y.type, [&]<class Input, class Output>(Input, Output) {
    const auto launch_for = [&]<class Weight>(Weight) {
      if constexpr (sizeof(Input) == 2 && sizeof(Output) == 2) {
        if (args.quantized.values) return pass::NormKernel<Input, Weight, Output, true>::launch(args, queue);
      }
      return pass::NormKernel<Input, Weight, Output>::launch(args, queue);
    };
    return has_wide_weight && (args.bias || args.formula.weight) ? launch_for(float()) : launch_for(Input());
  });
}

cudaError_t launch(const pass::NormBackward& args, const Queue& queue) {
  return with_norm_types(args.x.type, args.grad_y.type, [&]<class Input, class Output>(Input, Output) {
    return pass::NormBackwardKernel<Input, Output>::launch(args, queue);
  });
}

cudaError_t launch(const pass::RotateHeads& args, const Queue& queue) {
  const auto launch_for = [&]<class Element>(Element) {
    return args.is_backward ? pass::RotateHeadsKernel<Element, true>::launch(args, queue)
                            : pass::RotateHeadsKernel<Element, false>::launch(args, queue);
  };
  return args.parts[0].output.first.type == DataType::Float16 ? launch_for(Float16()) : launch_for(BFloat16());
}

cudaError_t launch(const pass::AppendToCache& args, const Queue& queue) {
  return kernel::launch<pass::AppendToCacheKernel>(args, {.blocks = 1}, queue);
}

}  // namespace warpgemm::kernels
