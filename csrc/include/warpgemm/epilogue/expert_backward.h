// The epilogue of the backward pass through an expert's hidden layer. The accumulator is `dy @ down_weight`, without
// the token's routing weight. With `hidden = activation(gate) * up`:
//
//   the routing weight's gradient is the sum of `accumulator * hidden` along the row
//   the hidden layer's gradient is `routing_weight * accumulator`
//   the down weight's gradient needs `routing_weight * hidden`
//
// So the experts' results need not be saved, and nothing divides by a routing weight, which may be zero.
#pragma once

#include <string_view>

#include "warpgemm/epilogue/activation_backward.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

struct ExpertBackward : Defaults {
  static constexpr std::string_view kName = "expert_backward";
  static constexpr InputOrder kInputOrder = InputOrder::BySubtile;
  static constexpr bool kRequiresTma = true;

  PerRow<"routing_weight", Precision::Accumulator> routing_weight;
  TileInput<"gate"> gate;
  TileInput<"up"> up;
  RowReduction<"grad_routing_weight", Sum> grad_routing_weight;
  TileOutput<"grad_gate"> grad_gate;
  TileOutput<"grad_up"> grad_up;
  TileOutput<"weighted_hidden"> weighted_hidden;  // optional
  Activation activation = Activation::None;

  using Self = ExpertBackward;
  using Operands = OperandList<&Self::routing_weight, &Self::gate, &Self::up, &Self::grad_routing_weight,
                               &Self::grad_gate, &Self::grad_up, &Self::weighted_hidden>;

  WARPGEMM_DEVICE void apply(auto& tile) const { differentiate_each(*this, tile); }

  WARPGEMM_DEVICE void differentiate(auto gradient, auto with_functor) const {
    // These two then make way for the hidden values, and for up's gradient.
    auto gates = gradient.load(gate), ups = gradient.load(up);
    const auto weights = gradient.load(routing_weight);
    auto of_gate = gates;
    with_functor([&](auto functor) {
      WARPGEMM_UNROLL
      for (int i = 0; i < gradient.kValues; ++i) {
        const auto activated = functor.forward(gates.values[i]), hidden = activated * ups.values[i];
        const auto of_hidden = weights.values[i] * gradient[i];
        of_gate.values[i] = functor.backward(gates.values[i], of_hidden * ups.values[i]);
        ups.values[i] = of_hidden * activated;
        gates.values[i] = weights.values[i] * hidden;
        gradient[i] *= hidden;
      }
    });
    gradient.reduce_rows(grad_routing_weight, [](auto value) { return value; });
    gradient.store(grad_gate, of_gate);
    gradient.store(grad_up, ups);
    if (weighted_hidden) gradient.store(weighted_hidden, gates);
  }
};

}  // namespace warpgemm::epilogue
