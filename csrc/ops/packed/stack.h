// The op `_packed_stack`: two or three layers on one input, in one launch, with their results side by side.
#pragma once

#include "ops/packed/packed_gemm.h"

namespace warpgemm::ops {

// Its weights are integers with zero points, so that the epilogue needs nothing of theirs. It has no biases.
struct PackedStack {
  static constexpr const char* kSchema =
      "_packed_stack(Tensor a, Tensor first_values, Tensor first_metadata, Tensor second_values, "
      "Tensor second_metadata, Tensor? third_values, Tensor? third_metadata, int scheme, int group, int arch, "
      "bool batch_invariant=False) -> Tensor";
  static constexpr std::array kProducts = {ProductArguments{.a = "a", .b = "first_values"},
                                           ProductArguments{.a = "a", .b = "second_values"},
                                           ProductArguments{.a = "a", .b = "third_values"}};

  c10::SmallVector<PackedGemm, WeightStack::kWeights> layers;

  [[nodiscard]] std::array<const Tensor*, 1> tensors() const { return {&layers[0].call.a}; }

  // Whether these layers, which have one input and one scheme, can be a stack.
  [[nodiscard]] bool is_possible() const {
    const auto fits = [](const PackedGemm& layer) {
      const c10::SymInt rows = layer.call.b.sym_size(0);
      return !layer.call.bias.defined() && !layer.call.c.defined() && rows > 0 && rows % WeightStack::kRowStep == 0 &&
             rows < kMaxExtent / WeightStack::kWeights;
    };
    return layers.size() >= 2 && layers.size() <= WeightStack::kWeights &&
           packed::has_zero_points(packing_of(layers[0].weight.scheme)) && std::ranges::all_of(layers, fits);
  }

  static PackedStack decode(const Tensor& a, const Tensor& first_values, const Tensor& first_metadata,
                            const Tensor& second_values, const Tensor& second_metadata,
                            const OptionalTensor& third_values, const OptionalTensor& third_metadata,
                            std::int64_t scheme, std::int64_t group, std::int64_t arch, bool batch_invariant) {
    PackedStack stack;
    const auto add = [&](const Tensor& values, const Tensor& metadata) {
      stack.layers.push_back(PackedGemm::decode(a, values, metadata, scheme, group, {}, {}, {}, {}, 0,
                                                code_of(a.scalar_type()), false, arch, batch_invariant));
    };
    add(first_values, first_metadata);
    add(second_values, second_metadata);
    if (third_values) add(*third_values, third_metadata.value_or(Tensor()));
    TORCH_CHECK_VALUE(stack.is_possible(),
                      "warpgemm._packed_stack: the weights must have zero points, and multiples of ",
                      WeightStack::kRowStep, " rows");
    return stack;
  }

  [[nodiscard]] auto encode() const {
    const PackedWeight &first = layers[0].weight, &second = layers[1].weight;
    const PackedWeight third = layers.size() > 2 ? layers[2].weight : PackedWeight();
    const Call& call = layers[0].call;
    return std::tuple(call.a, first.values, first.metadata, second.values, second.metadata, if_defined(third.values),
                      if_defined(third.metadata), code_of(first.scheme), first.group, code_of(call.request.arch),
                      call.request.batch_invariant);
  }

  [[nodiscard]] Tensor meta() const {
    c10::SymDimVector sizes = layers[0].call.output_sizes();
    for (std::size_t i = 1; i < layers.size(); ++i) sizes.back() += layers[i].call.b.sym_size(0);
    return layers[0].call.a.new_empty_symint(sizes);
  }

  [[nodiscard]] Tensor reference() const {
    std::vector<Tensor> results;
    for (const PackedGemm& layer : layers) results.push_back(std::get<0>(dispatch<PackedGemm>(layer)));
    return at::cat(results, -1);
  }

  [[nodiscard]] Tensor cuda() const {
    if (!layers[0].has_kernels() || layers[0].call.a.numel() == 0) return reference();
    PackedStack own = *this;  // with any copies
    Product product(layers[0].call);
    Problem& problem = product.problem;
    for (std::size_t i = layers.size(); i-- > 0;) {  // so that the first weight stays the problem's own
      describe_weight(problem, own.layers[i].weight);
      problem.stack.rows.at(i) = static_cast<int>(layers[i].call.b.size(0));
      if (i > 0) problem.stack.below.at(i - 1) = problem.b, problem.stack.metadata.at(i - 1) = problem.metadata;
    }
    problem.n = problem.stack.total_rows();
    epilogue::Linear<> epilogue;
    const Tensor output = product.allocate(epilogue.output, product.call.out_dtype);
    const bool has_run = !layers[0].unpacks_first() && product.launch(epilogue, /*has_alternative=*/true);
    return has_run ? output : side_by_side(product, output);
  }

  // Each layer writes its own columns.
  [[nodiscard]] Tensor side_by_side(const Product& whole, Tensor output) const {
    const Matrix all = whole.folding.view(output);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      PackedGemm layer = layers[i];
      const bool unpacks = layer.unpacks_first();
      if (unpacks) layer.call.b = layer.unpacked();
      Product product(layer.call);
      if (!unpacks) describe_weight(product.problem, layer.weight);
      const Matrix own = all.from(0, whole.problem.stack.first_row(static_cast<int>(i)));
      if (!product.launch(epilogue::Linear<>{.output = own})) return reference();
    }
    return output;
  }
};

}  // namespace warpgemm::ops
