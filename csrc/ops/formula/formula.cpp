// Presents a formula's tensors to its kernels.
#include "ops/formula/formula.h"

#include "ops/linear/product.h"
#include "warpgemm/pass/formula_arguments.h"

namespace warpgemm::ops {

using epilogue::Span;

// Calls `use(product, epilogue, its summary, the results)`.
template <int Products, class Use>
auto CompiledFormula::with_product(const Tensor& x, const Tensors& weights, Tensors tensors, bool saves,
                                   plan::Request request, Use use) {
  TORCH_INTERNAL_ASSERT(weights.size() == Products && inputs_.size() == Products + tensors.size());
  Product product({.a = x, .b = weights[0], .request = request}, tensors);
  Call second{.a = product.call.a, .b = weights.back()};
  if (Products == 2) product.problem.b2 = problem_of(second, product.folding).b;

  epilogue::FormulaOperands<Products> epilogue{.kernels = this};
  std::array<int, 4> counts{};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Span span = inputs_[Products + i].span;
    epilogue.input(span, counts.at(static_cast<std::size_t>(span))++) = product.folding.view(tensors[i]);
  }
  Tensors results{product.allocate(epilogue.output, outputs_[0].is_wide ? at::kFloat : x.scalar_type())};
  if (saves) results.push_back(product.allocate(epilogue.saved0, x.scalar_type()));
  if (saves && Products == 2) results.push_back(product.allocate(epilogue.saved1, x.scalar_type()));

  // To the planner a short formula is a common activation. A long one is a rare one, which lean kernels do not take.
  auto summary = plan::EpilogueSummary::of(epilogue, product.problem.output_extent(), product.results);
  summary.activation = is_long_ ? Activation::Tanh : Activation::Gelu;
  return use(product, epilogue, summary, std::move(results));
}

std::optional<CompiledFormula::Tensors> CompiledFormula::multiply(const Tensor& x, const Tensors& weights,
                                                                  const Tensors& tensors, bool saves, std::int64_t arch,
                                                                  bool batch_invariant) {
  const auto run = [](const Product& product, const auto& epilogue, const plan::EpilogueSummary& summary,
                      Tensors results) {
    const plan::Launches launches =
        product.gpu.plan(product.problem, summary, product.call.request, /*has_alternative=*/true);
    if (launches.first.kernel == nullptr) return std::optional<Tensors>();
    if (results[0].numel() > 0) product.gpu.launch(launches, product.problem, epilogue);
    return std::optional(std::move(results));
  };
  const plan::Request request = decode_request(-1, arch, batch_invariant);
  return weights.size() == 1 ? with_product<1>(x, weights, tensors, saves, request, run)
                             : with_product<2>(x, weights, tensors, saves, request, run);
}

plan::Explanation CompiledFormula::explain(const Tensor& x, const Tensors& weights, const Tensors& tensors, bool saves,
                                           std::int64_t arch, bool batch_invariant) {
  const auto describe = [](const Product& product, const auto&, const plan::EpilogueSummary& summary, const Tensors&) {
    const plan::Request& request = product.call.request;
    const plan::Launches launches = product.gpu.plan(product.problem, summary, request, /*has_alternative=*/true);
    if (launches.first.kernel == nullptr && launches.first.outcome != plan::Outcome::Aten)
      return plan::Explanation{.reason = "the formula is a pass after the product: no kernel for this GPU takes one"};
    return plan::explain(launches, product.problem, summary, product.gpu.machine(), request);
  };
  const plan::Request request = decode_request(-1, arch, batch_invariant);
  return weights.size() == 1 ? with_product<1>(x, weights, tensors, saves, request, describe)
                             : with_product<2>(x, weights, tensors, saves, request, describe);
}

CompiledFormula::Tensors CompiledFormula::apply(Tensors inputs, at::ScalarType dtype) {
  TORCH_INTERNAL_ASSERT(inputs.size() == inputs_.size() && std::ssize(inputs) <= pass::FormulaArguments::kMostMatrices);
  const Tensor like = inputs[0];
  const Gpu gpu(like);
  const Folding rows = rows_of(like);
  pass::FormulaArguments args{.rows = rows.rows(), .columns = extent_of(like).columns};
  std::ranges::transform(inputs, std::begin(args.inputs), [&](Tensor& input) { return rows.view(input); });

  Tensors outputs;
  for (const auto [span, is_wide] : outputs_) {
    if (span == Span::Tile) {
      outputs.push_back(gpu.allocate(like.sizes(), is_wide ? at::kFloat : dtype));
    } else {
      outputs.push_back(span == Span::Row ? gpu.allocate({args.rows, args.column_blocks()}, at::kFloat)
                                          : gpu.allocate({args.row_blocks(), args.columns}, at::kFloat));
    }
  }
  std::ranges::transform(outputs, std::begin(args.outputs), matrix_of);
  const Grid grid{checked_extent(std::int64_t{args.row_blocks()} * args.column_blocks(), "blocks")};
  if (grid.blocks > 0) launch({kPass, &args, sizeof(args), grid, args.kThreads, args.kSharedBytes}, gpu.queue());

  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Span span = outputs_[i].span;
    if (span == Span::Tile) continue;
    c10::DimVector sizes = span == Span::Row ? c10::DimVector(like.sizes()) : c10::DimVector(like.dim(), 1);
    sizes.back() = span == Span::Column ? args.columns : 1;
    outputs[i] = (span == Span::Scalar ? outputs[i].sum() : outputs[i].sum(span == Span::Row ? 1 : 0)).view(sizes);
  }
  return outputs;
}

}  // namespace warpgemm::ops
