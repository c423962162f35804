// The op `_gemm_terms`: up to four products of different K in one accumulator. That is the gradient of an input that
// several layers share, or a layer with a low-rank adapter.
#pragma once

#include "ops/linear/gemm.h"

namespace warpgemm::ops {

// Checks a further product for the accumulator of `first`.
inline Call checked_term(const Call& first, const Tensor& a, const Tensor& b, const Names& names) {
  const Call term = checked_layer({.a = a, .b = b, .request = first.request}, names);
  check_device(a, names.a, first.a, "the first product", names.op);
  TORCH_CHECK_TYPE(a.dtype() == first.a.dtype(), "warpgemm.", names.op, ": ", names.a, " is ",
                   dtype_name(a.scalar_type()), ", but the first product is ", dtype_name(first.a.scalar_type()));
  TORCH_CHECK_VALUE(sizes_agree(term.output_sizes(), first.output_sizes()), "warpgemm.", names.op, ": ", names.a,
                    " and ", names.b, " give a product of shape ", c10::SymIntArrayRef(term.output_sizes()),
                    ", but the first has ", c10::SymIntArrayRef(first.output_sizes()));
  return term;
}

// As problem_of, it may replace the call's tensors by copies.
inline Term term_of(Call& call, const Folding& folding) {
  const Problem problem = problem_of(call, folding);
  return {.a = problem.a, .b = problem.b, .k = problem.k};
}

// activation(the sum of each a @ b.T + bias) + residual, and with `saves` the activation's argument.
struct GemmTerms {
  static constexpr const char* kSchema =
      "_gemm_terms(Tensor a, Tensor b, Tensor? a2=None, Tensor? b2=None, Tensor? a3=None, Tensor? b3=None, "
      "Tensor? a4=None, Tensor? b4=None, Tensor? bias=None, Tensor? residual=None, int activation=0, bool saves=False, "
      "int arch=-1, bool batch_invariant=False) -> (Tensor, Tensor)";
  static constexpr std::array kProducts = {
      ProductArguments{.a = "a", .b = "b", .bias = "bias"}, ProductArguments{.a = "a2", .b = "b2"},
      ProductArguments{.a = "a3", .b = "b3"}, ProductArguments{.a = "a4", .b = "b4"}};

  Call first;                // with the epilogue
  std::array<Call, 3> rest;  // each a and b, or neither
  bool saves = false;

  [[nodiscard]] std::array<const Tensor*, 10> tensors() const {
    return {&first.a,   &first.b,   &first.bias, &first.residual, &rest[0].a,
            &rest[0].b, &rest[1].a, &rest[1].b,  &rest[2].a,      &rest[2].b};
  }

  static GemmTerms decode(const Tensor& a, const Tensor& b, const OptionalTensor& a2, const OptionalTensor& b2,
                          const OptionalTensor& a3, const OptionalTensor& b3, const OptionalTensor& a4,
                          const OptionalTensor& b4, const OptionalTensor& bias, const OptionalTensor& residual,
                          std::int64_t activation, bool saves, std::int64_t arch, bool batch_invariant) {
    const std::string_view op = "_gemm_terms";
    const Call first = checked_layer({.a = a,
                                      .b = b,
                                      .residual = residual.value_or(Tensor()),
                                      .bias = bias.value_or(Tensor()),
                                      .activation = decode_activation(activation),
                                      .request = decode_request(-1, arch, batch_invariant)},
                                     {.op = op});
    const auto term = [&](const OptionalTensor& left, const OptionalTensor& right, const Names& names) {
      TORCH_CHECK_VALUE(left.has_value() == right.has_value(), "warpgemm.", op, ": ", names.a, " and ", names.b,
                        " must be given together");
      return left && right ? checked_term(first, *left, *right, names) : Call{};
    };
    return {.first = first,
            .rest = {term(a2, b2, {.op = op, .a = "a2", .b = "b2"}), term(a3, b3, {.op = op, .a = "a3", .b = "b3"}),
                     term(a4, b4, {.op = op, .a = "a4", .b = "b4"})},
            .saves = saves};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(first.a, first.b, if_defined(rest[0].a), if_defined(rest[0].b), if_defined(rest[1].a),
                      if_defined(rest[1].b), if_defined(rest[2].a), if_defined(rest[2].b), if_defined(first.bias),
                      if_defined(first.residual), code_of(first.activation), saves, code_of(first.request.arch),
                      first.request.batch_invariant);
  }

  [[nodiscard]] TensorPair meta() const {
    return {Gemm{first}.meta(), empty_result(first.a, first.output_sizes(), first.out_dtype, saves)};
  }

  [[nodiscard]] TensorPair reference() const { return one_by_one(&Gemm::reference, &GemmSaving::reference); }

  [[nodiscard]] TensorPair cuda() const {
    Product product(first);
    std::array folded = rest;
    std::size_t count = 0;
    for (Call& term : folded) {
      if (term.a.defined() && term.a.size(-1) > 0) product.problem.terms.at(count++) = term_of(term, product.folding);
    }
    std::optional<TensorPair> results = product.launch_linear(saves, /*has_alternative=*/count > 0);
    if (!results && product.is_left_to_aten(linear_epilogue_of(product.call, product.folding)) &&
        vendor::takes(product.gpu, first))
      results = vendor::gemm(product.gpu, product.call, saves, folded);
    if (!results) return one_by_one(&Gemm::cuda, &GemmSaving::cuda);
    return saves ? *results : TensorPair(std::get<0>(*results), product.gpu.allocate({0}, first.out_dtype));
  }

 private:
  // The other products are added up in the accumulator's dtype, and enter the first one's epilogue.
  [[nodiscard]] TensorPair one_by_one(Tensor (Gemm::*multiply)() const, TensorPair (GemmSaving::*save)() const) const {
    Call last = first;
    for (Call term : rest) {
      if (!term.a.defined()) continue;
      term.c = last.c;
      term.out_dtype = reference::accumulator_dtype(first.out_dtype);
      last.c = (Gemm{term}.*multiply)();
    }
    return saves ? (GemmSaving{last}.*save)() : TensorPair((Gemm{last}.*multiply)(), first.a.new_empty({0}));
  }
};

}  // namespace warpgemm::ops
