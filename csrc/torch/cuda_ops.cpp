// The private ops on CUDA: describe the problem, plan it, allocate, and launch on the current stream.
#include "cuda_ops.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "folding.h"
#include "kernels/table.h"
#include "reference.h"

namespace warpgemm::ops {
namespace {

plan::Device describe_device(c10::DeviceIndex index) {
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(index);  // cached by PyTorch
  return {.capability = (10 * properties->major) + properties->minor,
          .sm_count = properties->multiProcessorCount,
          .shared_bytes = static_cast<int>(properties->sharedMemPerBlockOptin)};
}

kernel::Queue current_queue(c10::DeviceIndex index, const plan::Device& device) {
  return {.device = index, .sm_count = device.sm_count, .stream = c10::cuda::getCurrentCUDAStream(index)};
}

Tensor allocate(c10::IntArrayRef sizes, at::ScalarType dtype, c10::Device device) {
  return at::detail::empty_cuda(sizes, dtype, device, std::nullopt);
}

// Replaces an operand by a copy with vector rows along `major`, and returns the tensor that owns the copy.
Tensor realign(Matrix& operand, Extent extent, Major major, const Tensor& like, const kernel::Queue& queue) {
  const Matrix from = major == Major::K ? operand : operand.transposed();
  if (major == Major::MN) std::swap(extent.rows, extent.columns);
  if (from.batch_stride == 0) extent.batch = 1;
  const auto pitch = round_up<std::int64_t>(extent.columns, plan::kRealignedRowBytes / size_of(operand.type));
  Tensor copy = allocate({extent.batch, extent.rows, pitch}, like.scalar_type(), like.device());
  const Matrix to{.data = copy.data_ptr(),
                  .type = operand.type,
                  .batch_stride = extent.batch > 1 ? extent.rows * pitch : 0,
                  .row_stride = pitch,
                  .column_stride = 1};
  C10_CUDA_CHECK(kernels::realign(from, to, extent, queue));
  operand = major == Major::K ? to : to.transposed();
  return copy;
}

plan::Machine machine_for(const Tensor& tensor, std::span<const plan::Kernel> candidates = kernels::table()) {
  return {.device = describe_device(tensor.device().index()), .build = kernels::build_targets(), .kernels = candidates};
}

// Read when the product runs, as cuBLAS's wrappers do. `allowTF32CuBLAS` would raise if the user had mixed PyTorch's
// old and new settings.
plan::Request with_tf32_setting(plan::Request request) {
  const auto precision = at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  request.allows_tf32 = precision == at::Float32Precision::TF32 && !at::NoTF32Guard::should_disable_tf32();
  return request;
}

// A call with its outputs yet to be allocated, and the plan for it.
struct Planned {
  Call call;
  Folding folding;
  Gemm gemm;
  plan::Machine machine;
  plan::Plan plan;

  Planned(Call given, const plan::Machine& where)
      : call(std::move(given)),
        folding(Folding::choose(call)),
        gemm(describe(call, folding)),
        machine(where),
        plan(plan::choose(gemm, machine,
                          gemm.a.type == DataType::Float32 ? with_tf32_setting(call.request) : call.request)) {
    TORCH_CHECK_VALUE(plan.outcome != plan::Outcome::Refused, "warpgemm: ", explain().reason);
  }

  [[nodiscard]] plan::Explanation explain() const { return plan::explain(plan, gemm, machine, call.request); }
};

TensorPair launch(Planned& planned, bool saves) {
  const Call& call = planned.call;
  Gemm& gemm = planned.gemm;
  c10::DimVector sizes(call.a.sizes());
  sizes.back() = gemm.n;
  Tensor output = allocate(sizes, call.out_dtype, call.a.device());
  Tensor preactivation = saves ? allocate(sizes, result_dtype(call.a.scalar_type()), call.a.device()) : Tensor();
  if (output.numel() == 0) return {output, preactivation};
  gemm.output = planned.folding.view(output);
  gemm.preactivation = planned.folding.view(preactivation);

  // The copies may be freed at once: the allocator reuses them only for later work on this stream.
  const plan::Plan& plan = planned.plan;
  const kernel::Queue queue = current_queue(call.a.device().index(), planned.machine.device);
  const Tensor a = plan.realigns_a ? realign(gemm.a, gemm.a_extent(), plan.kernel->major_a, call.a, queue) : Tensor();
  const Tensor b = plan.realigns_b ? realign(gemm.b, gemm.b_extent(), plan.kernel->major_b, call.b, queue) : Tensor();
  C10_CUDA_CHECK(kernels::launch(*plan.kernel, gemm, queue));
  return {output, preactivation};
}

TensorPair run_by_aten(const Call& call, bool saves) {
  return saves ? reference::gemm_saving(call) : TensorPair(reference::gemm(call), Tensor());
}

TensorPair run(const Call& call, const plan::Machine& machine, bool saves) {
  if (call.a.is_complex()) return run_by_aten(call, saves);
  const c10::cuda::CUDAGuard guard(call.a.device());
  Planned planned(call, machine);
  if (planned.plan.kernel != nullptr) return launch(planned, saves);
  if (planned.plan.outcome == plan::Outcome::NotBuilt) {
    TORCH_WARN_ONCE("warpgemm: ", planned.explain().reason);
  }
  return run_by_aten(planned.call, saves);  // with any copy that folding has made, which ATen would make again
}

Tensor gemm(const Call& call) { return std::get<0>(run(call, machine_for(call.a), /*saves=*/false)); }

TensorPair gemm_saving(const Call& call) { return run(call, machine_for(call.a), /*saves=*/true); }

TensorPair epilogue_backward(BackwardCall call) {
  const c10::Device where = call.incoming.device();
  const plan::Device device = describe_device(where.index());
  if (!plan::loaded_target(device, kernels::build_targets())) {
    return reference::epilogue_backward(call);
  }

  const c10::cuda::CUDAGuard guard(where);
  const c10::DimVector sizes(call.incoming.sizes());
  const Folding folding(c10::IntArrayRef(sizes).slice(0, sizes.size() - 1), 0);
  Tensor gradient = allocate(call.wants_gradient ? sizes : c10::DimVector{0}, call.dtype, where);
  Tensor bias_gradient = allocate({call.wants_bias_gradient ? sizes.back() : 0}, call.dtype, where);
  const EpilogueGradient problem{
      .rows = folding.rows(),
      .columns = checked_extent(sizes.back(), "columns"),
      .type = data_type(call.dtype).value_or(DataType::Float64),
      .incoming = folding.view(call.incoming),
      .preactivation = call.activation == Activation::None ? Matrix() : folding.view(call.preactivation),
      .gradient = call.wants_gradient ? folding.view(gradient) : Matrix(),
      .bias_gradient = call.wants_bias_gradient ? Folding({}, 0).view(bias_gradient) : Matrix(),
      .activation = call.activation};
  const Tensor scratch = allocate({kernels::scratch_bytes(problem)}, at::kByte, where);
  C10_CUDA_CHECK(kernels::launch(problem, scratch.data_ptr(), current_queue(where.index(), device)));
  return {gradient, bias_gradient};
}

}  // namespace

plan::Explanation explain_on(const Call& call, const plan::Machine& machine) {
  return Planned(call, machine).explain();
}

plan::Explanation explain_on_cuda(const Call& call) { return explain_on(call, machine_for(call.a)); }

TensorPair run_kernel(const Call& call, std::size_t index, bool saves) {
  TORCH_CHECK_VALUE(call.a.is_cuda() && index < kernels::table().size(), "warpgemm: no kernel ", index,
                    " on this device");
  Call forced = call;
  forced.request.op_class = kernels::table()[index].op_class;  // so that one which cannot run is refused
  return run(forced, machine_for(call.a, kernels::table().subspan(index, 1)), saves);
}

TORCH_LIBRARY_IMPL(warpgemm, CUDA, library) {
  library.impl("_gemm", TORCH_FN(gemm_kernel<gemm>));
  library.impl("_gemm_saving", TORCH_FN(gemm_kernel<gemm_saving>));
  library.impl("_epilogue_backward", TORCH_FN(backward_kernel<epilogue_backward>));
}

}  // namespace warpgemm::ops
