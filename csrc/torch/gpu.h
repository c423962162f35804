// The GPU that an op runs on: plans its products, allocates from PyTorch, and launches on the current stream.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include "call.h"
#include "warpgemm/core/problem.h"
#include "warpgemm/kernel/queue.h"
#include "warpgemm/plan/planner.h"

namespace warpgemm::ops {

// For tests and benchmarks: until it is cleared, every product in the process runs on the kernel with this index in the
// table, divided as given, or raises.
void force_kernel(std::optional<std::size_t> index, plan::Division division);

// For tests: until it is cleared, every call is planned as if the GPU and the build were of this architecture.
void assume_architecture(std::optional<std::int64_t> capability);

// Makes the tensor's device current while it lives.
class Gpu {
 public:
  explicit Gpu(const Tensor& operand);

  [[nodiscard]] const plan::Machine& machine() const { return machine_; }
  [[nodiscard]] bool has_code() const { return loaded_.has_value(); }

  [[nodiscard]] Tensor allocate(c10::IntArrayRef sizes, at::ScalarType dtype) const;

  // Raises if the request is refused, or if there are too many tiles to number. A product with another epilogue than
  // Linear is never refused, since its caller has another way.
  [[nodiscard]] plan::Plan plan(const Gemm& gemm, plan::Request request) const;

  // With whatever copies before, and passes after, the plan needs.
  void launch(const plan::Plan& plan, Gemm gemm) const;
  void launch(const Finishing& problem) const;
  void launch(const Unpacking& problem) const;
  void launch(const RowQuantization& problem) const;
  void launch(const EpilogueGradient& problem) const;

 private:
  [[nodiscard]] kernel::Queue queue() const;
  [[nodiscard]] Tensor realign(Matrix& operand, Extent extent, Major major) const;
  void launch_in_slices(const plan::Plan& plan, const Gemm& gemm) const;

  c10::cuda::CUDAGuard guard_;
  plan::Machine machine_;
  std::optional<plan::Target> loaded_;
};

// Adds PyTorch's settings for TF32 and split-K to a request. As for cuBLAS, they are read when the product runs.
plan::Request with_pytorch_settings(plan::Request request, const Gemm& gemm);

}  // namespace warpgemm::ops
