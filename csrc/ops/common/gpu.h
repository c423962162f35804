// The GPU that an op runs on: plans its products, allocates from PyTorch, and launches on the current stream.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/table.h"
#include "ops/common/folding.h"
#include "warpgemm/epilogue/linear.h"
#include "warpgemm/plan/last_wave.h"

namespace warpgemm::ops {

// The device, without the SMs that PyTorch has been told to leave free; the build; and any profile.
plan::Machine describe_machine(c10::DeviceIndex index);

// Makes the tensor's device current while it lives.
class Gpu {
 public:
  explicit Gpu(const Tensor& operand);

  [[nodiscard]] const plan::Machine& machine() const { return machine_; }
  [[nodiscard]] bool has_code() const { return loaded_.has_value(); }

  // The tensor is empty unless `is_wanted`.
  [[nodiscard]] Tensor allocate(c10::IntArrayRef sizes, at::ScalarType dtype, bool is_wanted = true) const;

  // Raises if there are too many tiles to number, if the request is refused and the caller has no alternative, or if it
  // asks for both batch invariance and ATen's products.
  [[nodiscard]] plan::Launches plan(const Problem& problem, const plan::EpilogueSummary& epilogue,
                                    plan::Request request, bool has_alternative) const;

  // Launches a product, with whatever copies before it and passes after it the plans need.
  void launch(const plan::Launches& launches, const Problem& problem, const epilogue::Epilogue auto& epilogue) const {
    if (launches.last_wave.kernel == nullptr) return launch(launches.first, problem, &epilogue);
    launch(launches.first, launches.first_part(problem), &epilogue);
    const auto rest = epilogue::part_from(epilogue, launches.cut);
    launch(launches.last_wave, launches.last_part(problem), &rest);
  }

  // Plans a product and launches it. Returns false if it is left to ATen, or if no kernel has it and meets the request.
  [[nodiscard]] bool try_launch(const Problem& problem, const epilogue::Epilogue auto& epilogue, DataType results,
                                const plan::Request& request) const {
    const auto summary = plan::EpilogueSummary::of(epilogue, problem.output_extent(), results);
    const plan::Launches launches = plan(problem, summary, request, /*has_alternative=*/true);
    if (launches.first.kernel != nullptr) launch(launches, problem, epilogue);
    return launches.first.kernel != nullptr;
  }

  // Launches one of the passes of kernels/passes.h.
  void launch_pass(const auto&... arguments) const { C10_CUDA_CHECK(kernels::launch(arguments..., queue())); }
  void launch_pass(const pass::BiasActivationBackward& arguments) const;

  [[nodiscard]] kernel::Queue queue() const;

 private:
  [[nodiscard]] Tensor realign(Matrix& operand, Extent extent, Major major) const;
  void launch(const plan::Plan& plan, Problem problem, const void* epilogue) const;
  void launch_with_workspace(const plan::Plan& plan, const Problem& problem, const epilogue::Linear<>& epilogue) const;

  c10::cuda::CUDAGuard guard_;
  plan::Machine machine_;
  std::optional<plan::Target> loaded_;
};

// Whether a test or a benchmark has chosen the kernel.
bool is_forcing_kernel();

// Adds PyTorch's settings for TF32 and split-K to a request. As for cuBLAS, they are read when the product runs.
plan::Request with_pytorch_settings(plan::Request request, DataType type);

}  // namespace warpgemm::ops
