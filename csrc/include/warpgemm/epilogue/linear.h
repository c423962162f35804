// The epilogue of a linear layer and of a general product:
//
//   preactivation = alpha * acc + bias + beta * c        output = activation(preactivation) + residual
#pragma once

#include <string_view>
#include <type_traits>

#include "warpgemm/core/scalar.h"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// The activation is whichever of the library's `activation` names...
struct BuiltIn {};

// ...or always one functor, which has `Acc forward(Acc) const` and may carry run-time values.
template <class Functor>
struct Always {
  Functor functor;
};

// Every operand but the output is optional. `Saved` is the precision of the bias and of the preactivation.
template <class Activations = BuiltIn, Precision Saved = Precision::Result>
struct Linear : Defaults {
  static constexpr std::string_view kName = "linear";

  PerColumn<"bias", Saved> bias;
  TileInput<"c", Precision::Either> c;
  TileOutput<"preactivation", Saved> preactivation;
  TileInput<"residual", Precision::Either> residual;
  TileOutput<"output", Precision::Either> output;
  Scale alpha, beta;
  Activation activation = Activation::None;
  Activations activations;

  using Operands = OperandList<&Linear::bias, &Linear::c, &Linear::preactivation, &Linear::residual, &Linear::output>;

  // Whether it applies no more than alpha and the bias.
  [[nodiscard]] WARPGEMM_HOST_DEVICE bool is_affine() const {
    return std::is_same_v<Activations, BuiltIn> && activation == Activation::None && !c && !residual && !preactivation;
  }

  [[nodiscard]] bool only_scales() const { return is_affine() && !bias; }

  template <class Tile>
  WARPGEMM_DEVICE void apply(Tile& tile) const {
    using Acc = typename Tile::Acc;
    const Acc factor = alpha.as<Acc>();
    if (bias) {
      tile.combine(bias, [&](Acc acc, Acc value) { return multiply_add(factor, acc, value); });
    } else if (factor != 1) {
      tile.transform([&](Acc acc) { return factor * acc; });
    }
    if constexpr (Tile::kIsUnrolled) {
      // Most layers end here. Jumping over the code of the steps below would cost each an instruction-cache miss.
      if (__builtin_expect(is_affine(), 1)) return tile.store(output);
    }
    if (c) tile.combine(c, [&](Acc acc, Acc value) { return multiply_add(beta.as<Acc>(), value, acc); });
    if (preactivation) tile.store(preactivation);

    if constexpr (!std::is_same_v<Activations, BuiltIn>) {
      tile.transform([&](Acc acc) { return activations.functor.forward(acc); });
    } else if (Tile::kActivations != ActivationSet::None && activation != Activation::None) {
      // Storing each subtile while the next is computed gains up to 8% where K is short.
      const bool stores_early = Tile::kIsUnrolled && !residual;
      with_activation<typename Tile::Math, Tile::kActivations>(activation, [&](auto functor) {
        tile.for_each([&](auto subtile) {
          subtile.transform([&](Acc acc) { return functor.forward(acc); });
          if (stores_early) subtile.store(output);
        });
      });
      if (stores_early) return;
    }
    if (residual) tile.combine(residual, [](Acc acc, Acc value) { return multiply_add(Acc{1}, value, acc); });
    tile.store(output);
  }
};

// Only rounds the accumulator. It ends the pass that adds up a split-K workspace, if there is nothing else to apply.
struct Store : Defaults {
  TileOutput<"output"> output;

  using Operands = OperandList<&Store::output>;

  WARPGEMM_DEVICE void apply(auto& tile) const { tile.store(output); }
};

}  // namespace warpgemm::epilogue
