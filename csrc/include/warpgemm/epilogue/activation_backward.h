// The epilogue of the backward pass through an MLP's hidden layer. The accumulator is the hidden layer's gradient.
// It also recomputes the hidden layer, for the down weight's gradient, so that forward need not save it.
//
// There are no registers for a whole tile of inputs beside the accumulator, so each subtile is loaded, computed and
// stored before the next one.
#pragma once

#include <string_view>
#include <type_traits>

#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// Calls `backward.differentiate(subtile, with_functor)` for each subtile. An unrolled tile chooses the activation once
// for them all. A looped one chooses it after the loads, so that their long code is not repeated for each activation.
template <class Tile>
WARPGEMM_DEVICE void differentiate_each(const auto& backward, Tile& tile) {
  const auto with_functor = [&](auto use) {
    with_activation<typename Tile::Math, Tile::kActivations>(backward.activation, use);
  };
  if constexpr (Tile::kIsUnrolled) {
    with_functor([&](auto functor) {
      tile.for_each([&](auto gradient) { backward.differentiate(gradient, [&](auto use) { use(functor); }); });
    });
  } else {
    tile.for_each([&](auto gradient) { backward.differentiate(gradient, with_functor); });
  }
}

// For hidden = activation(gate) * up, or without IsGated, hidden = activation(gate).
template <bool IsGated>
struct ActivationBackward : Defaults {
  static constexpr std::string_view kName = IsGated ? "gated_backward" : "activation_backward";
  static constexpr InputOrder kInputOrder = InputOrder::BySubtile;
  static constexpr bool kRequiresTma = true;

  TileInput<"gate"> gate;
  TileInput<"up"> up;
  TileOutput<"grad_gate"> grad_gate;
  TileOutput<"grad_up"> grad_up;
  TileOutput<"hidden"> hidden;  // optional
  Activation activation = Activation::None;

  using Self = ActivationBackward;
  using Operands =
      std::conditional_t<IsGated, OperandList<&Self::gate, &Self::up, &Self::grad_gate, &Self::grad_up, &Self::hidden>,
                         OperandList<&Self::gate, &Self::grad_gate, &Self::hidden>>;

  WARPGEMM_DEVICE void apply(auto& tile) const { differentiate_each(*this, tile); }

  WARPGEMM_DEVICE void differentiate(auto gradient, auto with_functor) const {
    // These two then make way for the hidden values, and for up's gradient.
    auto gates = gradient.load(gate), ups = gates;
    if constexpr (IsGated) ups = gradient.load(up);
    with_functor([&](auto functor) {
      WARPGEMM_UNROLL
      for (int i = 0; i < gradient.kValues; ++i) {
        const auto activated = functor.forward(gates.values[i]);
        const auto factor = IsGated ? ups.values[i] : 1;
        ups.values[i] = gradient[i] * activated;
        gradient[i] = functor.backward(gates.values[i], gradient[i] * factor);
        gates.values[i] = activated * factor;
      }
    });
    gradient.store(grad_gate);
    if constexpr (IsGated) gradient.store(grad_up, ups);
    if (hidden) gradient.store(hidden, gates);
  }
};

}  // namespace warpgemm::epilogue
