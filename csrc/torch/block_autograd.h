// A feed-forward block that keeps only its pre-activations for backward.
#pragma once

#include <optional>

#include "call.h"

namespace warpgemm::ops {

// The layers that make the hidden values: one with the activation, and in a gated block a second on the same input.
struct Expansion {
  Call gate;
  std::optional<Call> up;
};

// What they give. Under `train_expansion` the hidden values have no history, and the pre-activations carry it.
struct Expanded {
  Tensor hidden, preactivation, up_preactivation;
  Tensor input;  // only if asked for: the gradient that reaches this is added to the input's inside its product
};

Expanded train_expansion(const Expansion& layers, bool passes_input);

// The hidden values, or the layer `down` on them, with a history that leads to the pre-activations.
Tensor train_contraction(const Expansion& layers, const Expanded& expanded, const std::optional<Call>& down);

}  // namespace warpgemm::ops
