// The op `_gemm_pair`: a @ b.T + a2 @ b2.T + residual, which is the gradient of a gated layer's input.
#pragma once

#include "ops/linear/gemm.h"

namespace warpgemm::ops {

struct GemmPair {
  static constexpr const char* kSchema =
      "_gemm_pair(Tensor a, Tensor b, Tensor a2, Tensor b2, Tensor? residual, int arch, bool batch_invariant=False) -> "
      "Tensor";
  static constexpr std::array kProducts = {ProductArguments{.a = "a", .b = "b"},
                                           ProductArguments{.a = "a2", .b = "b2"}};

  Call first, second;  // each a and b; the first may have a residual

  [[nodiscard]] std::array<const Tensor*, 5> tensors() const {
    return {&first.a, &first.b, &second.a, &second.b, &first.residual};
  }

  static GemmPair decode(const Tensor& a, const Tensor& b, const Tensor& a2, const Tensor& b2,
                         const OptionalTensor& residual, std::int64_t arch, bool batch_invariant) {
    const std::string_view op = "_gemm_pair";
    const plan::Request request = decode_request(-1, arch, batch_invariant);
    const Call first =
        checked_layer({.a = a, .b = b, .residual = residual.value_or(Tensor()), .request = request}, {.op = op});
    check_alike(a2, "a2", a, op);
    check_alike(b2, "b2", b, op);
    return {.first = first, .second = {.a = a2, .b = b2, .out_dtype = first.out_dtype, .request = request}};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(first.a, first.b, second.a, second.b, if_defined(first.residual), code_of(first.request.arch),
                      first.request.batch_invariant);
  }

  [[nodiscard]] Tensor meta() const { return empty_result(first.a, first.output_sizes(), first.out_dtype); }

  [[nodiscard]] Tensor reference() const {
    const auto value = [](const Call& term) {
      return std::get<0>(reference::evaluate(term, reference::fused_dtype(term.a)));
    };
    return reference::rounded(value(first) + value(second), first.out_dtype);
  }

  [[nodiscard]] Tensor cuda() const {
    Gemm other{second};
    if (other.out_dtype == at::kDouble) {  // its kernels take one pair of operands
      other.residual = Gemm{first}.cuda();
      return other.cuda();
    }
    Product product(first);
    const Problem continuation = problem_of(other, product.folding);
    product.problem.a2 = continuation.a;
    product.problem.b2 = continuation.b;
    if (const std::optional<TensorPair> results = product.launch_linear(/*saves=*/false)) return std::get<0>(*results);
    if (!vendor::takes(product.gpu, first)) return reference();
    return std::get<0>(vendor::gemm(product.gpu, product.call, /*saves=*/false, std::array<Call, 1>{other}));
  }
};

}  // namespace warpgemm::ops
