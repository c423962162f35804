// What the Python module needs of the library beyond the dispatcher: plans, modes, and hooks for tests.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {

// One of the matrix products of a private op, by the names of its schema's arguments: a [..., K] times b [..., N, K].
// Python derives from these the op's FLOP formula, and what activation checkpointing takes it for.
struct ProductArguments {
  const char *a, *b, *bias = nullptr;
  const char* only_if = nullptr;  // a flag without which the op leaves this product out
};

std::map<std::string, std::vector<ProductArguments>>& products_of_ops();

// For the whole process: the modes must reach the threads that a model's work is handed to.
void set_modes(std::optional<std::int64_t> arch, bool batch_invariant);

// The `arch` and `batch_invariant` that a public op would now pass to a private one.
std::pair<std::int64_t, bool> mode_codes();

// Measurements, and the GPU that they are of.
struct Profile : plan::Measurements {
  std::string gpu;
};

// For the whole process.
void set_profile(std::optional<Profile> profile);

// What Python needs to know of a GPU.
struct GpuSummary {
  std::string identity;  // as a Profile has it
  plan::Device device;
  std::optional<plan::Target> loaded;
};

GpuSummary summarize_gpu(c10::DeviceIndex index);

// Whether the build has code for the GPU, and whether our kernels multiply any 16-bit layers there.
std::pair<bool, bool> routes_on(c10::DeviceIndex index);

// The forward pass of `warpgemm.Linear`, for plain tensors. Where ATen would multiply, that is F.linear itself, which
// costs the host least. Unless the layer `is_forced`, fp32 and fp64 go to F.linear too.
at::Tensor layer_forward(const at::Tensor& x, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                         bool is_forced);

// The arguments of `linear`, but for the weight.
struct LinearArguments {
  at::Tensor x;
  std::optional<at::Tensor> bias, residual;
  std::optional<std::string_view> activation;
  std::optional<at::ScalarType> out_dtype;
};

// The plan that `linear` follows.
plan::Explanation explain(const LinearArguments& arguments, const at::Tensor& weight,
                          std::optional<std::int64_t> op_class);
plan::Explanation explain_packed(const LinearArguments& arguments, const at::Tensor& values, const at::Tensor& metadata,
                                 std::int64_t in_features, std::int64_t scheme, std::int64_t group);

// The plan that it would follow on a described machine. Only the tensors' sizes, strides and alignment are read.
plan::Explanation explain_on(const plan::Machine& machine, const LinearArguments& arguments, const at::Tensor& weight,
                             const plan::Request& request);

// For tests and benchmarks: until it is cleared, every product in the process runs on the kernel with this index in the
// table, with K split as given, or raises. The planner still chooses a run-time tile if this one has no rows.
void force_kernel(std::optional<std::size_t> index, SplitK split, RuntimeTile tile);

// For tests: until it is cleared, every call is planned as if the GPU and the build were of this architecture.
void assume_architecture(std::optional<std::int64_t> capability);

}  // namespace warpgemm::ops
