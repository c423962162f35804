// A Call as the kernels see it: a Problem and an epilogue, which point into the call's tensors.
#pragma once

#include "ops/common/gpu.h"
#include "ops/linear/call.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {

// The folding that copies least. A b that the batch shares lets the batch and the rows be divided anywhere. `others`
// are further operands of the epilogue.
inline Folding folding_for(const Call& call, std::span<const Tensor> others = {}) {
  // A batch of matrices shorter than a tile would leave most of each tile empty: a copy that merges them costs less.
  constexpr std::int64_t kFewestRowsOfBatch = 128;
  const c10::IntArrayRef leading = leading_sizes(call.a);
  if (call.b.dim() > 2) return {leading, leading.size() - 1};
  for (std::size_t split = 0; split < leading.size(); ++split) {
    if (split > 0 && c10::multiply_integers(leading.slice(split)) < kFewestRowsOfBatch) break;
    Folding folding(leading, split);
    const auto merges = [&](const Tensor& tensor) { return folding.merges(tensor); };
    if (merges(call.a) && merges(call.c) && merges(call.residual) && std::ranges::all_of(others, merges))
      return folding;
  }
  return {leading, 0};
}

// These two replace any of the call's tensors whose strides do not fold by a copy. As in BLAS, a term whose factor is
// zero is not read, so NaN in it has no effect.
inline Problem problem_of(Call& call, const Folding& folding) {
  const c10::IntArrayRef b_leading = leading_sizes(call.b);
  return {.batch = folding.batch(),
          .m = folding.rows(),
          .n = checked_extent(call.b.size(-2), "columns"),
          .k = is_constant(call.alpha, 0) ? 0 : checked_extent(call.a.size(-1), "terms in each sum"),
          .a = folding.view(call.a),
          .b = Folding(b_leading, b_leading.size() - 1).view(call.b)};
}

// Without its outputs.
template <class Epilogue = epilogue::Linear<>>
Epilogue linear_epilogue_of(Call& call, const Folding& folding) {
  Epilogue epilogue;
  epilogue.bias = row_view(call.bias);
  epilogue.c = is_constant(call.beta, 0) ? Matrix() : folding.view(call.c);
  epilogue.residual = folding.view(call.residual);
  epilogue.alpha = call.alpha.toDouble();
  epilogue.beta = call.beta.toDouble();
  epilogue.activation = call.activation;
  return epilogue;
}

struct Product {
  Call call;
  Gpu gpu;
  Folding folding;
  Problem problem;
  DataType results;  // of the kernel; some of an epilogue's operands may be fp32 beside them

  explicit Product(Call given, std::span<const Tensor> others = {})
      : call(std::move(given)),
        gpu(call.a),
        folding(folding_for(call, others)),
        problem(problem_of(call, folding)),
        results(data_type(result_dtype(call.a.scalar_type()))) {}

  // Allocates a result of the output's shape, and points `operand` to it. If it is not wanted, it is an empty tensor.
  Tensor allocate(Matrix& operand, at::ScalarType dtype, bool is_wanted = true) const {
    c10::DimVector sizes(call.a.sizes());
    sizes.back() = problem.n;
    Tensor tensor = gpu.allocate(sizes, dtype, is_wanted);
    if (is_wanted) operand = folding.view(tensor);
    return tensor;
  }

  [[nodiscard]] plan::Launches plan(const epilogue::Epilogue auto& epilogue, bool has_alternative = false) const {
    const auto summary = plan::EpilogueSummary::of(epilogue, problem.output_extent(), results);
    const plan::Launches chosen = gpu.plan(problem, summary, call.request, has_alternative);
    if (chosen.first.outcome == plan::Outcome::NotBuilt) {
      TORCH_WARN_ONCE("warpgemm: ", plan::explain(chosen, problem, summary, gpu.machine()).reason);
    }
    return chosen;
  }

  [[nodiscard]] bool is_left_to_aten(const epilogue::Epilogue auto& epilogue) const {
    return plan(epilogue, /*has_alternative=*/true).first.outcome == plan::Outcome::Aten;
  }

  // The results, from one of our kernels with the linear epilogue. The second is undefined unless it `saves`.
  [[nodiscard]] std::optional<TensorPair> launch_linear(bool saves, bool has_alternative = false) {
    auto epilogue = linear_epilogue_of(call, folding);
    TensorPair results(allocate(epilogue.output, call.out_dtype),
                       saves ? allocate(epilogue.preactivation, result_dtype(call.a.scalar_type())) : Tensor());
    return launch(epilogue, has_alternative) ? std::optional(std::move(results)) : std::nullopt;
  }

  // Returns false if the product is left to ATen, or if no kernel has it with this epilogue. If the caller's op_class
  // or architecture is the cause, it raises instead, unless the op `has_alternative` kernels to try.
  [[nodiscard]] bool launch(const epilogue::Epilogue auto& epilogue, bool has_alternative = false) const {
    const plan::Launches chosen = plan(epilogue, has_alternative);
    if (chosen.first.kernel != nullptr && problem.batch > 0 && problem.m > 0 && problem.n > 0)
      gpu.launch(chosen, problem, epilogue);
    return chosen.first.kernel != nullptr;
  }
};

}  // namespace warpgemm::ops
