// The op `_moe`: a mixture of gated experts. It is four kernels:
//
//   sort the pairs  ->  gather, multiply and gate  ->  the down layer  ->  add each token's results, with their weights
#pragma once

#include "ops/common/vectors.h"
#include "ops/experts/grouped.h"
#include "ops/experts/routing.h"
#include "warpgemm/epilogue/gated.h"

namespace warpgemm::ops {

inline void check_routing(const Tensor& x, const Tensor& index, const Tensor& weight, std::string_view op) {
  TORCH_CHECK_VALUE(x.dim() == 2, "warpgemm.", op, ": x has shape ", x.sym_sizes(), ", but must be [tokens, features]");
  check_is_real_float(x, "x", op);
  TORCH_CHECK_TYPE(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, "warpgemm.", op,
                   ": expert_index is ", dtype_name(index.scalar_type()), ", but must be torch.int64 or torch.int32");
  check_not_scalar(index, "expert_index", op);
  check_alike(index, "expert_index", {x.sym_size(0), index.sym_size(-1)}, index.scalar_type(), x.device(), op);
  check_is_real_float(weight, "expert_weight", op);
  check_alike(weight, "expert_weight", index.sym_sizes(), weight.scalar_type(), x.device(), op);
}

// What the forward and the backward op share.
struct Experts {
  Tensor x, index, weight;  // [tokens, features], and twice [tokens, slots]
  Tensor gate, up;          // each [experts, hidden, features]; or without `up`, the first has both
  Tensor down;              // [experts, out_features, hidden]
  Activation activation = Activation::None;
  plan::Request request;

  [[nodiscard]] std::array<const Tensor*, 5> inputs() const { return {&x, &weight, &gate, &up, &down}; }
  [[nodiscard]] c10::SymInt hidden() const { return down.sym_size(2); }
  [[nodiscard]] c10::SymDimVector preactivation_sizes() const { return {index.sym_numel(), 2 * hidden()}; }

  [[nodiscard]] TensorPair gate_and_up() const { return up.defined() ? TensorPair(gate, up) : halves(gate); }

  // Along the second dimension.
  static TensorPair halves(const Tensor& both) {
    const c10::SymInt half = both.sym_size(1) / 2;
    return {both.narrow_symint(1, 0, half), both.narrow_symint(1, half, half)};
  }

  void check(std::string_view op) const {
    check_routing(x, index, weight, op);
    TORCH_CHECK_VALUE(down.dim() == 3, "warpgemm.", op, ": down_weight has shape ", down.sym_sizes(),
                      ", but must be [experts, out_features, hidden_features]");
    check_alike(down, "down_weight", down.sym_sizes(), x.scalar_type(), x.device(), op);
    const c10::SymDimVector sizes{down.sym_size(0), up.defined() ? hidden() : 2 * hidden(), x.sym_size(1)};
    check_alike(gate, "gate_weight", sizes, x.scalar_type(), x.device(), op);
    if (up.defined()) check_alike(up, "up_weight", gate, op);
  }

  // Whose grouped products run between our passes. With neither's, the reference definition serves.
  enum class Products : std::uint8_t { Ours, Atens, Neither };

  [[nodiscard]] Products products() const {
    if (extent_of(x).rows == 0 || index.numel() == 0 || gate.numel() == 0 || down.numel() == 0)
      return Products::Neither;
    if (has_grouped_kernels(x, request)) return Products::Ours;
    const Gpu gpu(x);
    const bool has_product =
        vendor::has_grouped_product(gpu, x, down.size(0), {x.size(1), down.size(1), down.size(2)}, request);
    return gpu.has_code() && has_product ? Products::Atens : Products::Neither;
  }

  // For a product that the kernels are known to have.
  void launch(const Routing& routing, const Problem& problem, const epilogue::Epilogue auto& epilogue) const {
    const bool has_run = routing.gpu().try_launch(problem, epilogue, problem.a.type, request);
    TORCH_CHECK(has_run, "warpgemm: this build lacks some of the experts' kernels");
  }

  // For the references: both pre-activations of each pair, in the accumulator's dtype.
  [[nodiscard]] TensorPair preactivations(const ReferenceRouting& routing, const Tensor& rows) const {
    const auto [gates, ups] = gate_and_up();
    const at::ScalarType wide = reference::accumulator_dtype(x.scalar_type());
    return {grouped_product(rows, gates, routing.ends(), request).to(wide),
            grouped_product(rows, ups, routing.ends(), request).to(wide)};
  }
};

// With `saves`, it also returns each pair's two pre-activations, side by side, which only `_moe_backward` can use.
struct Moe : Experts {
  static constexpr const char* kSchema =
      "_moe(Tensor x, Tensor expert_index, Tensor expert_weight, Tensor gate_weight, Tensor? up_weight, "
      "Tensor down_weight, int activation, bool saves, int arch, bool batch_invariant=False) -> (Tensor, Tensor)";

  bool saves = false;

  [[nodiscard]] auto tensors() const { return inputs(); }

  static Moe decode(const Tensor& x, const Tensor& index, const Tensor& weight, const Tensor& gate,
                    const OptionalTensor& up, const Tensor& down, std::int64_t activation, bool saves,
                    std::int64_t arch, bool batch_invariant) {
    const Experts experts{.x = x,
                          .index = index,
                          .weight = weight,
                          .gate = gate,
                          .up = up.value_or(Tensor()),
                          .down = down,
                          .activation = decode_activation(activation),
                          .request = decode_request(-1, arch, batch_invariant)};
    experts.check("_moe");
    return {experts, saves};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(x, index, weight, gate, if_defined(up), down, code_of(activation), saves, code_of(request.arch),
                      request.batch_invariant);
  }

  [[nodiscard]] TensorPair meta() const {
    return {x.new_empty_symint({x.sym_size(0), down.sym_size(1)}),
            empty_result(x, preactivation_sizes(), x.scalar_type(), saves)};
  }

  [[nodiscard]] TensorPair reference() const {
    const reference::NoAutocast no_autocast;
    const at::ScalarType dtype = x.scalar_type();
    const ReferenceRouting routing(index, down.size(0));
    const auto [gates, ups] = preactivations(routing, routing.sorted(x.unsqueeze(1)));
    const Tensor hidden_rows = (reference::activate(gates, activation, request.batch_invariant) * ups).to(dtype);
    const Tensor results = grouped_product(hidden_rows, down, routing.ends(), request);
    return {routing.summed(results * routing.sorted(weight.unsqueeze(2)).to(gates.scalar_type()), dtype),
            saves ? at::cat({gates, ups}, 1).to(dtype) : x.new_empty({0})};
  }

  [[nodiscard]] TensorPair cuda() const {
    const Products whose = products();
    if (whose == Products::Neither) return reference();
    const Routing routing(index, down.size(0));
    if (whose == Products::Atens) return around_atens_products(routing);
    const Tensor saved = routing.allocate_rows(2 * down.size(2), x.scalar_type(), saves);
    const Tensor hidden_rows = expand(routing, saved);
    const Tensor results = routing.allocate_rows(down.size(1), x.scalar_type());
    launch(routing, routing.product(hidden_rows, down), epilogue::Linear<>{.output = matrix_of(results)});
    return {routing.combine(results, weight), saved};
  }

  [[nodiscard]] TensorPair around_atens_products(const Routing& routing) const {
    const auto multiply = [&](const Tensor& a, const Tensor& b) {
      return vendor::grouped_by_rows(a, b, routing.ends());
    };
    const Tensor rows = routing.gather(x), first = multiply(rows, gate);
    const auto [gates, ups] = up.defined() ? TensorPair(first, multiply(rows, up)) : halves(first);
    const Tensor hidden_rows = routing.allocate_rows(down.size(2), x.scalar_type());
    routing.gpu().launch_pass(
        pass::StoredAccumulator{.extent = extent_of(gates), .first = matrix_of(gates), .second = matrix_of(ups)},
        epilogue::Gated{.output = matrix_of(hidden_rows), .activation = activation}, data_type(x.scalar_type()));
    const Tensor output = routing.combine(multiply(hidden_rows, down), weight);
    if (!saves) return {output, x.new_empty({0})};
    return {output, up.defined() ? at::cat({gates, ups}, 1) : first};
  }

  // Blocks that gather their rows cannot share them, which costs a large product 5%. A gathered copy costs as much as
  // 110 hidden columns, so it wins for wide experts.
  [[nodiscard]] bool prefers_gathered_copy() const {
    constexpr std::int64_t kWideExperts = 2048, kFewRows = 128;
    return down.size(2) > kWideExperts && index.numel() > kFewRows * down.size(0);
  }

  // Only wgmma's loader gathers. Any other kernel reads a gathered copy.
  [[nodiscard]] Tensor expand(const Routing& routing, const Tensor& saved) const {
    const auto [gates, ups] = gate_and_up();
    Tensor hidden_rows = routing.allocate_rows(down.size(2), x.scalar_type());
    epilogue::Gated epilogue{.output = matrix_of(hidden_rows), .activation = activation};
    if (saves) {
      epilogue.saved_gate = matrix_of(saved);
      epilogue.saved_up = epilogue.saved_gate.from(0, static_cast<int>(down.size(2)));
    }
    const auto with_up = [&, &ups = ups](Problem problem) {
      problem.b2 = batch_of(ups);
      return problem;
    };
    // A copy, where one is needed, keeps x's layout from choosing the instruction.
    const Tensor tokens = with_vector_rows(x);
    const bool gathers = x.size(1) * x.element_size() % kVectorBytes == 0 && !prefers_gathered_copy();
    if (!gathers || !routing.gpu().try_launch(with_up(routing.gathering_product(tokens, gates)), epilogue,
                                              data_type(x.scalar_type()), request)) {
      const Tensor rows = routing.gather(tokens);
      launch(routing, with_up(routing.product(rows, gates)), epilogue);
    }
    return hidden_rows;
  }

  [[nodiscard]] TensorPair autograd() const;  // in gradients.h
};

}  // namespace warpgemm::ops
