// Scratch comes from PyTorch's allocator, and may be freed as soon as its kernels are queued: the allocator reuses it
// only for later work on the same stream.
#include "ops/common/gpu.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/EmptyTensor.h>

#include <algorithm>
#include <atomic>

#include "ops/common/modes.h"
#include "ops/common/profile.h"
#include "warpgemm/plan/cache.h"

namespace warpgemm::ops {
namespace {

// Small enough for a lock-free atomic.
struct Forced {
  std::int64_t index : 16 = -1, workspace_splits : 20 = 1, cluster_splits : 5 = 1;
  std::int64_t rows : 13 = 0, cluster_m : 5 = 1, cluster_n : 5 = 1;
};

std::atomic<Forced> forced;
std::atomic<int> assumed_capability = -1;

}  // namespace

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
  machine.measured = profile_for(index, machine);
  return machine;
}

namespace {

// The loss has several products with limits, and the experts several with groups. Forcing a kernel of one of them
// leaves the others to the planner.
bool is_for_another_product(const plan::Kernel& kernel, const Problem& problem, const plan::EpilogueSummary& epilogue) {
  if (kernel.grouping != Grouping::None && problem.groups) {
    return kernel.epilogue != epilogue.name || kernel.grouping != problem.groups.side ||
           kernel.packing != problem.packing || kernel.major_b != plan::Access::of(problem.b, problem.b_extent()).major;
  }
  return kernel.has_limits && problem.has_limits() &&
         (kernel.epilogue != epilogue.name || kernel.major_a != plan::Access::of(problem.a, problem.a_extent()).major);
}

}  // namespace

void force_kernel(std::optional<std::size_t> index, SplitK split, RuntimeTile tile) {
  constexpr int kMostWorkspaceSplits = 65536;
  TORCH_CHECK_VALUE(!index || *index < kernels::table().size(), "warpgemm: there is no kernel ", index.value_or(0));
  TORCH_CHECK_VALUE(split.cluster >= 1 && split.cluster <= SplitK::kLargestCluster && split.workspace >= 1 &&
                        split.workspace <= kMostWorkspaceSplits,
                    "warpgemm: cluster_splits must be from 1 to ", SplitK::kLargestCluster,
                    ", and workspace_splits from 1 to ", kMostWorkspaceSplits);
  TORCH_CHECK_VALUE(tile.rows == 0 || (index && kernels::table()[*index].takes(tile)),
                    "warpgemm: that kernel does not take that tile");
  forced = {.index = index ? static_cast<std::int64_t>(*index) : -1,
            .workspace_splits = split.workspace,
            .cluster_splits = split.cluster,
            .rows = tile.rows,
            .cluster_m = tile.cluster_m,
            .cluster_n = tile.cluster_n};
}

bool is_forcing_kernel() { return forced.load(std::memory_order_relaxed).index >= 0; }

void assume_architecture(std::optional<std::int64_t> capability) {
  assumed_capability = static_cast<int>(code_of(decode_request(-1, capability.value_or(-1), false).arch));
}

plan::Request with_pytorch_settings(plan::Request request, DataType type) {
  const at::Context& settings = at::globalContext();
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

Tensor Gpu::allocate(c10::IntArrayRef sizes, at::ScalarType dtype, bool is_wanted) const {
  return at::detail::empty_cuda(is_wanted ? sizes : c10::IntArrayRef{0}, dtype, guard_.current_device(), std::nullopt);
}

kernel::Queue Gpu::queue() const {
  const c10::DeviceIndex index = guard_.current_device().index();
  return {.device = index,
          .sm_count = machine_.device.sm_count,
          .stream = c10::cuda::getCurrentCUDAStream(index),
          .starts_early = loaded_ && loaded_->capability >= static_cast<int>(Arch::Sm90)};
}

plan::Launches Gpu::plan(const Problem& problem, const plan::EpilogueSummary& epilogue, plan::Request request,
                         bool has_alternative) const {
  Forced only = forced.load(std::memory_order_relaxed);
  if (only.index >= 0 && is_for_another_product(machine_.kernels[only.index], problem, epilogue)) only = {};
  request = with_pytorch_settings(request, problem.a.type);
  const auto checked = [&](const plan::Launches& chosen, const plan::Machine& machine) {
    const plan::Plan& first = chosen.first;
    TORCH_CHECK_VALUE(first.outcome != plan::Outcome::Refused ||
                          (has_alternative && (only.index < 0 || problem.groups.gathered_rows != nullptr)),
                      "warpgemm: ", plan::explain(chosen, problem, epilogue, machine, request).reason);
    if (first.outcome == plan::Outcome::Aten) check_aten_may_run(request, "under use_aten_products()");
    if (first.kernel != nullptr) checked_extent(plan::tile_count(first.instance(), problem.as_batch()), "tiles");
    return chosen;
  };
  static thread_local plan::PlanCache cache;
  if (only.index < 0 && machine_.build.data() == kernels::build_targets().data())
    return checked(cache.choose(problem, epilogue, machine_, request), machine_);

  plan::Machine machine = machine_;  // as a test or a benchmark has altered it
  if (only.index >= 0) {
    machine.kernels = machine.kernels.subspan(only.index, 1);
    request.op_class = machine.kernels.front().op_class;
    request.split_k = {.cluster = static_cast<int>(only.cluster_splits),
                       .workspace = static_cast<int>(only.workspace_splits)};
    if (only.rows > 0)
      request.tile = {static_cast<int>(only.rows), static_cast<int>(only.cluster_m), static_cast<int>(only.cluster_n)};
  }
  return checked(plan::choose_launches(problem, epilogue, machine, request), machine);
}

// Replaces an operand by a copy with vector rows along `major`, and returns the tensor that owns the copy.
Tensor Gpu::realign(Matrix& operand, Extent extent, Major major) const {
  const Matrix from = major == Major::K ? operand : operand.transposed();
  if (major == Major::MN) extent = extent.transposed();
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

void Gpu::launch(const plan::Plan& plan, Problem problem, const void* epilogue) const {
  const plan::Kernel& kernel = *plan.kernel;
  if (problem.row_sums && !kernel.sums_rows) {
    launch_pass(pass::BiasActivationBackward{.rows = problem.k,
                                             .columns = problem.m,
                                             .type = problem.a.type,
                                             .grad_output = problem.a.transposed(),
                                             .bias_gradient = problem.row_sums.transposed()});
    problem.row_sums = {};
  }

  std::array<Tensor, plan::kOperands.size()> copies;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const plan::Operand& operand = plan::kOperands.at(i);
    if (plan.realigns.at(i))
      copies.at(i) = realign(problem.*operand.matrix, operand.extent(problem), operand.major(kernel));
  }
  if (plan.split_k.workspace > 1) {  // which only kernels with the linear epilogue can do
    launch_with_workspace(plan, problem, *static_cast<const epilogue::Linear<>*>(epilogue));
  } else {
    C10_CUDA_CHECK(kernels::launch(plan, problem, epilogue, queue()));
  }
}

void Gpu::launch_with_workspace(const plan::Plan& plan, const Problem& problem,
                                const epilogue::Linear<>& epilogue) const {
  const int parts = plan.split_k.workspace;
  const at::ScalarType dtype = problem.a.type == DataType::Float64 ? at::kDouble : at::kFloat;
  Tensor products = allocate({parts, problem.m, problem.n}, dtype);
  Tensor row_sums = allocate({parts, 1, problem.row_sums ? problem.m : 0}, dtype);
  const auto view = [](Tensor& workspace) { return Folding(leading_sizes(workspace), 1).view(workspace); };
  const auto stored = [&](Tensor& workspace, int rows, int columns) {
    return pass::StoredAccumulator{.extent = {.batch = parts, .rows = rows, .columns = columns},
                                   .first = view(workspace)};
  };
  const bool only_scales = epilogue.only_scales();  // then a lighter pass will do

  Problem split = problem;
  split.batch = parts;
  split.a.batch_stride = split.b.batch_stride = 0;
  if (problem.row_sums) split.row_sums = view(row_sums).transposed();
  const epilogue::Linear<> to_workspace{.output = view(products), .alpha = only_scales ? epilogue.alpha : Scale()};
  C10_CUDA_CHECK(kernels::launch(plan, split, &to_workspace, queue()));
  if (only_scales) {
    launch_pass(stored(products, problem.m, problem.n), epilogue::Store{.output = epilogue.output},
                epilogue.output.type);
  } else {
    launch_pass(stored(products, problem.m, problem.n), epilogue, problem.a.type);
  }
  if (problem.row_sums) {
    launch_pass(stored(row_sums, 1, problem.m), epilogue::Store{.output = problem.row_sums.transposed()},
                problem.row_sums.type);
  }
}

void Gpu::launch_pass(const pass::BiasActivationBackward& arguments) const {
  const Tensor scratch = allocate({kernels::scratch_bytes(arguments)}, at::kByte);
  launch_pass(arguments, scratch.data_ptr());
}

}  // namespace warpgemm::ops
