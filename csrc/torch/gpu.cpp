// Scratch comes from PyTorch's allocator, and may be freed as soon as its kernels are queued: the allocator reuses it
// only for later work on the same stream.
#include "gpu.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>
#include <c10/cuda/CUDAException.h>

#include <algorithm>
#include <atomic>

#include "folding.h"
#include "kernels/table.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {
namespace {

struct Forced {
  std::int16_t index = -1, split = 1;
  std::int32_t slices = 1;
};

std::atomic<Forced> forced;
std::atomic<int> assumed_capability = -1;

// The device, without the SMs that PyTorch has been told to leave free, and the build.
plan::Machine describe_machine(c10::DeviceIndex index) {
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(index);  // cached by PyTorch
  const int left_free = at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0);
  const int all = properties->multiProcessorCount;
  plan::Machine machine{.device = {.capability = (10 * properties->major) + properties->minor,
                                   .sm_count = std::clamp(all - left_free, 1, all),
                                   .shared_bytes = static_cast<int>(properties->sharedMemPerBlockOptin)},
                        .build = kernels::build_targets(),
                        .kernels = kernels::table()};
  if (const int capability = assumed_capability.load(std::memory_order_relaxed); capability >= 0) {
    static thread_local plan::Target target;
    target = {.capability = capability, .is_ptx = false};
    machine.build = std::span(&target, 1);
    machine.device.capability = capability;
    machine.device.shared_bytes = std::min(machine.device.shared_bytes, arch::features_of(capability).shared_bytes());
  }
  return machine;
}

}  // namespace

void force_kernel(std::optional<std::size_t> index, plan::Division division) {
  TORCH_CHECK_VALUE(!index || *index < kernels::table().size(), "warpgemm: there is no kernel ", index.value_or(0));
  TORCH_CHECK_VALUE(division.split >= 1 && division.split <= plan::kLargestSplit && division.slices >= 1,
                    "warpgemm: split must be from 1 to ", plan::kLargestSplit, ", and slices at least 1");
  forced = {.index = static_cast<std::int16_t>(index.value_or(-1)),
            .split = static_cast<std::int16_t>(division.split),
            .slices = division.slices};
}

void assume_architecture(std::optional<std::int64_t> capability) {
  assumed_capability = static_cast<int>(code_of(decode_request(-1, capability.value_or(-1), false).arch));
}

plan::Request with_pytorch_settings(plan::Request request, const Gemm& gemm) {
  const at::Context& settings = at::globalContext();
  const DataType type = gemm.a.type;
  if (type == DataType::Float32) {
    // `allowTF32CuBLAS` would raise if the user had mixed PyTorch's old and new settings.
    const auto precision = settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
    request.allows_tf32 = precision == at::Float32Precision::TF32 && !at::NoTF32Guard::should_disable_tf32();
  } else if (type == DataType::Float16 || type == DataType::BFloat16) {
    const auto reduction =
        type == DataType::Float16 ? settings.allowFP16ReductionCuBLAS() : settings.allowBF16ReductionCuBLAS();
    request.allows_split_k = reduction != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
  }
  return request;
}

Gpu::Gpu(const Tensor& operand)
    : guard_(operand.device()),
      machine_(describe_machine(operand.device().index())),
      loaded_(plan::loaded_target(machine_.device, machine_.build)) {}

Tensor Gpu::allocate(c10::IntArrayRef sizes, at::ScalarType dtype) const {
  return at::detail::empty_cuda(sizes, dtype, guard_.current_device(), std::nullopt);
}

kernel::Queue Gpu::queue() const {
  const c10::DeviceIndex index = guard_.current_device().index();
  return {.device = index,
          .sm_count = machine_.device.sm_count,
          .stream = c10::cuda::getCurrentCUDAStream(index),
          .starts_early = loaded_ && loaded_->capability >= static_cast<int>(Arch::Sm90)};
}

plan::Plan Gpu::plan(const Gemm& gemm, plan::Request request) const {
  plan::Machine machine = machine_;
  const Forced only = forced.load(std::memory_order_relaxed);
  if (only.index >= 0) {
    machine.kernels = machine.kernels.subspan(only.index, 1);
    request.op_class = machine.kernels.front().op_class;
    request.division = {.split = only.split, .slices = only.slices};
  }
  const plan::Plan chosen = plan::choose(gemm, machine, with_pytorch_settings(request, gemm));
  TORCH_CHECK_VALUE(chosen.outcome != plan::Outcome::Refused || (gemm.fusion != Fusion::Linear && only.index < 0),
                    "warpgemm: ", plan::explain(chosen, gemm, machine, request).reason);
  if (chosen.kernel != nullptr) checked_extent(plan::tile_count(*chosen.kernel, gemm), "tiles");
  return chosen;
}

// Replaces an operand by a copy with vector rows along `major`, and returns the tensor that owns the copy.
Tensor Gpu::realign(Matrix& operand, Extent extent, Major major) const {
  const Matrix from = major == Major::K ? operand : operand.transposed();
  if (major == Major::MN) std::swap(extent.rows, extent.columns);
  if (from.batch_stride == 0) extent.batch = 1;
  const auto pitch = round_up<std::int64_t>(extent.columns, plan::kRealignedRowBytes / size_of(operand.type));
  Tensor copy = allocate({extent.batch, extent.rows, pitch * size_of(operand.type)}, at::kByte);
  const Matrix to{.data = copy.data_ptr(),
                  .type = operand.type,
                  .batch_stride = extent.batch > 1 ? extent.rows * pitch : 0,
                  .row_stride = pitch,
                  .column_stride = 1};
  C10_CUDA_CHECK(kernels::realign(from, to, extent, queue()));
  operand = major == Major::K ? to : to.transposed();
  return copy;
}

void Gpu::launch(const plan::Plan& plan, Gemm gemm) const {
  const plan::Kernel& kernel = *plan.kernel;
  if (gemm.row_sums && !kernel.sums_rows) {
    launch(EpilogueGradient{.rows = gemm.k,
                            .columns = gemm.m,
                            .type = gemm.a.type,
                            .incoming = gemm.a.transposed(),
                            .bias_gradient = gemm.row_sums.transposed()});
    gemm.row_sums = {};
  }

  std::array<Tensor, plan::kOperands.size()> copies;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const plan::Operand& operand = plan::kOperands.at(i);
    if (plan.realigns.at(i)) copies.at(i) = realign(gemm.*operand.matrix, operand.extent(gemm), operand.major(kernel));
  }
  if (plan.division.slices > 1) {
    launch_in_slices(plan, gemm);
  } else {
    C10_CUDA_CHECK(kernels::launch(kernel, gemm, queue(), plan.division.split));
  }
}

void Gpu::launch_in_slices(const plan::Plan& plan, const Gemm& gemm) const {
  const int slices = plan.division.slices;
  const bool is_double = gemm.a.type == DataType::Float64;
  const auto room = [&](int rows, int columns) {
    const Tensor sums = allocate({slices, rows, columns}, is_double ? at::kDouble : at::kFloat);
    return std::pair(sums, Matrix{.data = sums.data_ptr(),
                                  .type = is_double ? DataType::Float64 : DataType::Float32,
                                  .batch_stride = sums.stride(0),
                                  .row_stride = columns,
                                  .column_stride = 1});
  };
  const auto add_up = [&](const Matrix& sums, const Matrix& total, int rows, int columns) {
    launch(Finishing{.gemm = {.batch = slices, .m = rows, .n = columns, .output = total}, .sums = sums});
  };

  const auto [owner, sums] = room(gemm.m, gemm.n);
  const auto [row_owner, row_sums] = room(1, gemm.row_sums ? gemm.m : 0);
  Gemm sliced = gemm;
  sliced.batch = slices;
  sliced.batch_slices_k = true;
  sliced.a.batch_stride = sliced.b.batch_stride = 0;
  sliced.output = sums;
  if (gemm.row_sums) sliced.row_sums = row_sums.transposed();
  C10_CUDA_CHECK(kernels::launch(*plan.kernel, sliced, queue(), plan.division.split));
  add_up(sums, gemm.output, gemm.m, gemm.n);
  if (gemm.row_sums) add_up(row_sums, gemm.row_sums.transposed(), 1, gemm.m);
}

void Gpu::launch(const Finishing& problem) const { C10_CUDA_CHECK(kernels::launch(problem, queue())); }

void Gpu::launch(const Unpacking& problem) const { C10_CUDA_CHECK(kernels::launch(problem, queue())); }

void Gpu::launch(const RowQuantization& problem) const { C10_CUDA_CHECK(kernels::launch(problem, queue())); }

void Gpu::launch(const EpilogueGradient& problem) const {
  const Tensor scratch = allocate({kernels::scratch_bytes(problem)}, at::kByte);
  C10_CUDA_CHECK(kernels::launch(problem, scratch.data_ptr(), queue()));
}

}  // namespace warpgemm::ops
