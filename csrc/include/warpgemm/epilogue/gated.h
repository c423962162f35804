// The epilogue of a gated layer, such as SwiGLU, whose two accumulators are the gate and the up projection:
//
//   gate = first + gate_bias        up = second + up_bias        output = activation(gate) * up
#pragma once

#include <string_view>

#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

struct Gated : Defaults {
  static constexpr std::string_view kName = "gated";
  static constexpr int kAccumulators = 2;

  PerColumn<"gate_bias"> gate_bias;     // optional
  PerColumn<"up_bias"> up_bias;         // optional
  TileOutput<"saved_gate"> saved_gate;  // for backward: both of these, or neither
  TileOutput<"saved_up"> saved_up;
  TileOutput<"output"> output;
  Activation activation = Activation::None;

  using Operands =
      OperandList<&Gated::gate_bias, &Gated::up_bias, &Gated::saved_gate, &Gated::saved_up, &Gated::output>;

  template <class Tile>
  WARPGEMM_DEVICE void apply(Tile& tile) const {
    if (gate_bias) tile.for_each([&](auto gate, auto /*up*/) { gate.combine(gate_bias, Sum()); });
    if (up_bias) tile.for_each([&](auto /*gate*/, auto up) { up.combine(up_bias, Sum()); });
    if (saved_gate) {
      tile.for_each([&](auto gate, auto up) {
        gate.store(saved_gate);
        up.store(saved_up);
      });
    }
    with_activation<typename Tile::Math, Tile::kActivations>(activation, [&](auto functor) {
      tile.for_each([&](auto gate, auto up) {
        WARPGEMM_UNROLL
        for (int i = 0; i < gate.kValues; ++i) gate[i] = functor.forward(gate[i]) * up[i];
      });
    });
    tile.store(output);
  }
};

}  // namespace warpgemm::epilogue
