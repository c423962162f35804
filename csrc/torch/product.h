// What the private ops on CUDA share.
#pragma once

#include "folding.h"
#include "gpu.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {

// A call as the kernels see it. The Gemm points into the call's tensors.
struct Product {
  Call call;
  Gpu gpu;
  Folding folding;
  Gemm gemm;

  explicit Product(Call given)
      : call(std::move(given)), gpu(call.a), folding(Folding::choose(call)), gemm(describe(call, folding)) {}

  // A result of the output's shape, for `matrix` to point to; an empty tensor if it is not wanted.
  Tensor result(Matrix& matrix, at::ScalarType dtype, bool wanted = true) const {
    if (!wanted) return gpu.allocate({0}, dtype);
    c10::DimVector sizes(call.a.sizes());
    sizes.back() = gemm.n;
    Tensor tensor = gpu.allocate(sizes, dtype);
    matrix = folding.view(tensor);
    return tensor;
  }

  // False if no kernel has this product and epilogue.
  [[nodiscard]] bool launch() const {
    const plan::Plan plan = gpu.plan(gemm, call.request);
    if (plan.outcome == plan::Outcome::NotBuilt) {
      TORCH_WARN_ONCE("warpgemm: ", plan::explain(plan, gemm, gpu.machine()).reason);
    }
    if (plan.kernel != nullptr && gemm.batch > 0 && gemm.m > 0 && gemm.n > 0) gpu.launch(plan, gemm);
    return plan.kernel != nullptr;
  }
};

// Every leading dimension of a tensor as rows, for a pass.
inline Folding rows_of(const Tensor& tensor) { return {tensor.sizes().slice(0, tensor.dim() - 1), 0}; }

// Those rows, and the columns. It raises past the limit, so a pass asks before it allocates.
inline Extent extent_of(const Tensor& tensor) {
  return {.batch = 1, .rows = rows_of(tensor).rows(), .columns = checked_extent(tensor.size(-1), "columns")};
}

// Raises if the request is refused.
plan::Explanation explain_on(const Gemm& gemm, const plan::Request& request, const plan::Machine& machine);

}  // namespace warpgemm::ops
