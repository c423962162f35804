// The op `_moe_backward`, and the autograd of `_moe`, which keeps only x and the pre-activations.
#pragma once

#include "ops/experts/moe.h"
#include "warpgemm/epilogue/expert_backward.h"

namespace warpgemm::ops {

// Returns the gradients of `inputs()`. Those that are not wanted are empty.
struct MoeBackward : Experts {
  static constexpr const char* kSchema =
      "_moe_backward(Tensor incoming, Tensor preactivations, Tensor x, Tensor expert_index, Tensor expert_weight, "
      "Tensor gate_weight, Tensor? up_weight, Tensor down_weight, int activation, int wanted, int arch, "
      "bool batch_invariant=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  enum Input : std::uint8_t { kX, kWeight, kGate, kUp, kDown, kGradients };
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

  Tensor incoming, saved;
  std::uint64_t wanted = 0;  // a bit for each Input

  [[nodiscard]] std::array<const Tensor*, 6> tensors() const { return {&x, &weight, &gate, &up, &down, &incoming}; }
  [[nodiscard]] bool wants(unsigned input) const {
    return (wanted >> input & 1U) != 0 && inputs().at(input)->defined();
  }

  static MoeBackward decode(const Tensor& incoming, const Tensor& saved, const Tensor& x, const Tensor& index,
                            const Tensor& weight, const Tensor& gate, const OptionalTensor& up, const Tensor& down,
                            std::int64_t activation, std::int64_t wanted, std::int64_t arch, bool batch_invariant) {
    const Experts experts = Moe::decode(x, index, weight, gate, up, down, activation, true, arch, batch_invariant);
    check_alike(incoming, "incoming", {x.sym_size(0), down.sym_size(1)}, x.scalar_type(), x.device(), "_moe_backward");
    check_alike(saved, "preactivations", experts.preactivation_sizes(), x.scalar_type(), x.device(), "_moe_backward");
    return {experts, incoming, saved, static_cast<std::uint64_t>(wanted)};
  }

  [[nodiscard]] auto encode() const {
    return std::tuple(incoming, saved, x, index, weight, gate, if_defined(up), down, code_of(activation),
                      static_cast<std::int64_t>(wanted), code_of(request.arch), request.batch_invariant);
  }

  // Calls `compute` with each input whose gradient is wanted, in order.
  [[nodiscard]] Results each_wanted(auto compute) const {
    const auto one = [&](Input input) { return wants(input) ? compute(input) : x.new_empty({0}); };
    return {one(kX), one(kWeight), one(kGate), one(kUp), one(kDown)};
  }

  [[nodiscard]] Results meta() const {
    return each_wanted(
        [&](Input input) { return inputs().at(input)->new_empty_symint(inputs().at(input)->sym_sizes()); });
  }

  // The gradient of `gate` or of `up`, from those of both pre-activations and from x's gathered rows.
  [[nodiscard]] Tensor of_first_layer(Input input, const Tensor& of_both, const Tensor& rows,
                                      const Tensor& ends) const {
    const auto [of_gates, of_ups] = halves(of_both);
    return grouped_weight_gradient(input == kUp ? of_ups : (up.defined() ? of_gates : of_both), rows, ends, false,
                                   request);
  }

  // It computes the pre-activations again, so that higher derivatives reach x and the weights through them.
  [[nodiscard]] Results reference() const {
    const reference::NoAutocast no_autocast;
    const at::ScalarType dtype = x.scalar_type();
    const ReferenceRouting routing(index, down.size(0));
    const Tensor& ends = routing.ends();
    const Tensor rows = routing.sorted(x.unsqueeze(1)), of_results = routing.sorted(incoming.unsqueeze(1));
    const auto [gates, ups] = preactivations(routing, rows);
    const at::ScalarType wide = gates.scalar_type();
    const Tensor weights = routing.sorted(weight.unsqueeze(2)).to(wide);
    const Tensor unweighted = grouped_product(of_results, down.mT(), ends, request).to(wide),
                 of_hidden = weights * unweighted;
    const Tensor activated = reference::activate(gates, activation, request.batch_invariant),
                 hidden_rows = activated * ups;
    const Tensor of_gates = reference::activate_backward(gates, activation, of_hidden * ups, request.batch_invariant);
    const Tensor of_both = at::cat({of_gates, of_hidden * activated}, 1).to(dtype);
    return each_wanted([&](Input input) {
      if (input == kX) {
        const Tensor both = up.defined() ? at::cat({gate, up}, 1) : gate;
        return routing.summed(grouped_product(of_both, both.mT(), ends, request).to(wide), dtype);
      }
      if (input == kWeight)
        return routing.unsorted((unweighted * hidden_rows).sum(1, true)).sum(2).to(weight.scalar_type());
      if (input == kDown)
        return grouped_weight_gradient(of_results, (weights * hidden_rows).to(dtype), ends, false, request);
      return of_first_layer(input, of_both, rows, ends);
    });
  }

  // The weights' gradients sum over gathered rows, which TMA must find in order. So here the gathers are passes.
  [[nodiscard]] Results cuda() const {
    const Products whose = products();
    if (whose == Products::Neither) return reference();
    const Routing routing(index, down.size(0));
    const auto [of_both, of_weight, of_down] = through_down_layer(routing, whose);
    const Tensor of_x = wants(kX) ? routing.combine(of_rows(routing, of_both, whose)) : Tensor();
    const Tensor rows = wants(kGate) || wants(kUp) ? routing.gather(x) : Tensor();
    const std::array<Tensor, kGradients> known{of_x, of_weight, Tensor(), Tensor(), of_down};
    return each_wanted([&, &of_both = of_both](Input input) {
      return input == kGate || input == kUp ? of_first_layer(input, of_both, rows, routing.ends()) : known.at(input);
    });
  }

  // The gradients of both pre-activations, of the routing weights and of `down`. What else it needs is freed on return.
  [[nodiscard]] TensorTriple through_down_layer(const Routing& routing, Products whose) const {
    const at::ScalarType dtype = x.scalar_type();
    const int columns = checked_extent(down.size(2), "columns");
    const Tensor of_results = routing.gather(incoming), weights = routing.sorted(weight.to(at::kFloat));
    const Tensor of_both = routing.allocate_rows(std::int64_t{2} * columns, dtype);
    const Tensor weighted_hidden = routing.allocate_rows(columns, dtype, wants(kDown));
    const Tensor sums = routing.allocate_rows(ceil_div(columns, epilogue::kReducedColumns), at::kFloat);
    const epilogue::ExpertBackward epilogue{.routing_weight = column_of(weights),
                                            .gate = matrix_of(saved),
                                            .up = matrix_of(saved).from(0, columns),
                                            .grad_routing_weight = matrix_of(sums),
                                            .grad_gate = matrix_of(of_both),
                                            .grad_up = matrix_of(of_both).from(0, columns),
                                            .weighted_hidden = wants(kDown) ? matrix_of(weighted_hidden) : Matrix(),
                                            .activation = activation};
    if (whose == Products::Ours) {
      launch(routing, routing.product(of_results, down.mT()), epilogue);
    } else {
      const Tensor acc = vendor::grouped_by_rows(of_results, down.mT(), routing.ends());
      routing.gpu().launch_pass(pass::StoredAccumulator{.extent = extent_of(acc), .first = matrix_of(acc)}, epilogue,
                                data_type(dtype));
    }
    return {
        of_both, wants(kWeight) ? routing.unsorted(sums.sum(1)).to(weight.scalar_type()) : Tensor(),
        wants(kDown) ? grouped_weight_gradient(of_results, weighted_hidden, routing.ends(), false, request) : Tensor()};
  }

  // Separate weights are two segments of one K.
  [[nodiscard]] Tensor of_rows(const Routing& routing, const Tensor& of_both, Products whose) const {
    const auto [of_gates, of_ups] = halves(of_both);
    if (whose == Products::Atens) {
      const Tensor first = vendor::grouped_by_rows(up.defined() ? of_gates : of_both, gate.mT(), routing.ends());
      return up.defined() ? first.add_(vendor::grouped_by_rows(of_ups, up.mT(), routing.ends())) : first;
    }
    Problem problem = routing.product(up.defined() ? of_gates : of_both, gate.mT());
    if (up.defined()) {
      problem.a2 = matrix_of(of_ups);
      problem.b2 = batch_of(up.mT());
    }
    Tensor gradient = routing.allocate_rows(x.size(1), x.scalar_type());
    launch(routing, problem, epilogue::Linear<>{.output = matrix_of(gradient)});
    return gradient;
  }
};

// One for each of `Experts::inputs()` that autograd wants, and undefined for the others.
inline variable_list gradients_of(AutogradContext& context, const Experts& experts, const Tensor& incoming,
                                  const Tensor& saved) {
  MoeBackward call{experts, incoming, saved};
  for (unsigned input = 0; input < MoeBackward::kGradients; ++input)
    call.wanted |= (is_wanted(context, input) ? 1U : 0U) << input;
  variable_list gradients =
      std::apply([](const auto&... each) { return variable_list{each...}; }, dispatch<MoeBackward>(call));
  for (unsigned input = 0; input < MoeBackward::kGradients; ++input) {
    if (!call.wants(input)) gradients[input] = Tensor();
  }
  return gradients;
}

struct MoeFunction : Function<MoeFunction> {
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight, const Tensor& gate,
                               const OptionalTensor& /*up*/, const Tensor& down, const Tensor& index, const Moe& call) {
    const auto [output, saved] = dispatch_below_autograd<Moe>(call);
    context->save_for_backward({x, index, weight, gate, call.up, down, saved});
    context->mark_non_differentiable({saved});
    context->set_materialize_grads(false);
    save_presence(call.tensors(), *context);
    ProductGradients::save({.a = x, .b = gate, .activation = call.activation, .request = call.request}, *context);
    return {output, saved};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    constexpr int kInputs = MoeBackward::kGradients + 2;
    if (!grad_outputs[0].defined()) return variable_list(kInputs);
    const variable_list saved = context->get_saved_variables();
    const ProductGradients layer(*context);
    const Experts experts{.x = saved[0],
                          .index = saved[1],
                          .weight = saved[2],
                          .gate = saved[3],
                          .up = saved[4],
                          .down = saved[5],
                          .activation = layer.activation(),
                          .request = layer.request()};
    variable_list gradients = gradients_of(*context, experts, grad_outputs[0], saved[6]);
    gradients.resize(kInputs);
    return gradients;
  }
};

inline TensorPair Moe::autograd() const {
  if (any_has_tangent(tensors()) || !any_needs_gradient(tensors())) return differentiate_reference(*this);
  const variable_list outputs =
      MoeFunction::apply(x, weight, gate, if_defined(up), down, index, Moe{*this, /*saves=*/true});
  return {outputs[0], saves ? outputs[1] : x.new_empty({0})};
}

}  // namespace warpgemm::ops
