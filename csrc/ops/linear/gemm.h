// The ops `_gemm`, `_gemm_saving` and `_gemm_summing`, whose arguments are a Call. gradients.h has their autograd.
#pragma once

#include "ops/linear/epilogue_backward.h"
#include "ops/linear/product.h"
#include "ops/linear/vendor.h"

namespace warpgemm::ops {

#define WARPGEMM_CALL_ARGUMENTS                                                                                 \
  "(Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? residual, Scalar alpha, Scalar beta, int activation, " \
  "int out_dtype, int op_class, int arch, bool batch_invariant=False)"

struct Gemm : Call {
  static constexpr const char* kSchema = "_gemm" WARPGEMM_CALL_ARGUMENTS " -> Tensor";
  static constexpr std::array kProducts = {ProductArguments{.a = "a", .b = "b", .bias = "bias"}};

  [[nodiscard]] Tensor meta() const { return empty_result(a, output_sizes(), out_dtype); }

  [[nodiscard]] Tensor reference() const {
    return reference::rounded(std::get<0>(reference::evaluate(*this, reference::compute_dtype(*this))), out_dtype);
  }

  // ATen is given any copy that folding has made, which it would otherwise make again.
  [[nodiscard]] Tensor cuda() const {
    if (a.is_complex()) return reference();
    Product product(*this);
    if (std::optional<TensorPair> results = product.launch_linear(/*saves=*/false))
      return std::get<0>(*std::move(results));
    return vendor::takes(product.gpu, *this) ? std::get<0>(vendor::gemm(product.gpu, product.call, /*saves=*/false))
                                             : Gemm{product.call}.reference();
  }

  [[nodiscard]] Tensor autograd() const;
};

// It also returns the activation's argument, in the operands' dtype.
struct GemmSaving : Call {
  static constexpr const char* kSchema = "_gemm_saving" WARPGEMM_CALL_ARGUMENTS " -> (Tensor, Tensor)";
  static constexpr std::array kProducts = Gemm::kProducts;

  [[nodiscard]] at::ScalarType saved_dtype() const { return result_dtype(a.scalar_type()); }

  [[nodiscard]] TensorPair meta() const {
    return {empty_result(a, output_sizes(), out_dtype), empty_result(a, output_sizes(), saved_dtype())};
  }

  [[nodiscard]] TensorPair reference() const {
    const auto [output, saved] = reference::evaluate(*this, reference::compute_dtype(*this));
    return {reference::rounded(output, out_dtype), activation == Activation::None
                                                       ? reference::fresh_copy(saved, saved_dtype())
                                                       : reference::rounded(saved, saved_dtype())};
  }

  [[nodiscard]] TensorPair cuda() const {
    if (a.is_complex()) return reference();
    Product product(*this);
    if (std::optional<TensorPair> results = product.launch_linear(/*saves=*/true)) return *std::move(results);
    return vendor::takes(product.gpu, *this) ? vendor::gemm(product.gpu, product.call, /*saves=*/true)
                                             : GemmSaving{product.call}.reference();
  }

  [[nodiscard]] TensorPair autograd() const;
};

// It also returns the sum of each row of a matrix `a`. Beside a weight's gradient, that is the bias's gradient.
struct GemmSumming : Call {
  static constexpr const char* kSchema = "_gemm_summing" WARPGEMM_CALL_ARGUMENTS " -> (Tensor, Tensor)";
  static constexpr std::array kProducts = Gemm::kProducts;

  void check_a() const {
    TORCH_CHECK_VALUE(a.dim() == 2 && is_real_float(a.scalar_type()),
                      "warpgemm._gemm_summing: a must be a matrix of real floats");
  }

  [[nodiscard]] TensorPair meta() const {
    check_a();
    return {Gemm{*this}.meta(), a.new_empty_symint({a.sym_size(0)})};
  }

  [[nodiscard]] TensorPair reference() const {
    check_a();
    const reference::NoAutocast no_autocast;
    return {Gemm{*this}.reference(), a.sum(1)};
  }

  [[nodiscard]] TensorPair cuda() const {
    check_a();
    Product product(*this);
    if (product.problem.n > 0 && product.problem.k == a.size(1)) {  // otherwise the product does not read a
      Tensor sums = product.gpu.allocate({product.problem.m}, a.scalar_type());
      product.problem.row_sums = row_view(sums).transposed();
      if (const std::optional<TensorPair> results = product.launch_linear(/*saves=*/false))
        return {std::get<0>(*results), sums};
    }
    const EpilogueBackward sum{.grad_output = a.mT(), .dtype = a.scalar_type(), .wants_bias_gradient = true};
    return {Gemm{*this}.cuda(), std::get<1>(sum.cuda())};
  }
};

#undef WARPGEMM_CALL_ARGUMENTS

}  // namespace warpgemm::ops
