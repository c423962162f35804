// The kernels of an MLP's hidden layer: the gated product, and the backward pass through the activation.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/activation_backward.h"
#include "warpgemm/epilogue/gated.h"

namespace warpgemm::kernels {

WARPGEMM_FAMILY(hidden_layer, fp16, bf16) {
  using epilogue::Gated;
  // Adapters need the first for large layers, since the swapped kernel does not take them.
  add_hopper<Half, kK, kK, Gated, Lean<Deep128x192>, PingPong128x128, Cooperative64x128, Cooperative64x64,
             Cooperative16x64>(table);
  using Interleaved = MmaSync<Half, 16, 16, Shape<1, 2>>;  // so that a warp has columns of both halves of B
  add_multistage<Interleaved, Large<3>, Gated>(table, 1024);
  add_multistage<Interleaved, Small<4>, Gated>(table, 1024);
  add_multistage<Interleaved, FewRows, Gated>(table, 512);

  using Backward = epilogue::ActivationBackward<false>;
  using GatedBackward = epilogue::ActivationBackward<true>;
  // Unpacking fp16 takes the registers that wide subtiles need.
  using Largest = std::conditional_t<std::is_same_v<Half, BFloat16>, Backward128x192Wide, Backward128x192>;
  add_hopper<Half, kK, kMN, Backward, Lean<Largest>, Backward128x128, Cooperative64x64>(table);
  add_hopper<Half, kK, kMN, GatedBackward, Lean<Backward128x192>, Backward128x128, Cooperative64x64>(table);
  add_multistage<MmaSync<Half>, Large<3>, Backward, kK, kMN>(table, 1024);
  add_multistage<MmaSync<Half>, Small<4>, Backward, kK, kMN>(table, 1024);
  add_multistage<MmaSync<Half>, Large<3>, GatedBackward, kK, kMN>(table, 1024);
  add_multistage<MmaSync<Half>, Small<4>, GatedBackward, kK, kMN>(table, 1024);
}

// With the tokens along wgmma's N.
WARPGEMM_FAMILY(swapped_hidden_layer, fp16, bf16) {
  add_swapped<Half, kK, kK, epilogue::Gated, Swapped128PingPong>(table);
  add_swapped<Half, kK, kMN, epilogue::ActivationBackward<false>, SwappedBackward>(table);
  add_swapped<Half, kK, kMN, epilogue::ActivationBackward<true>, SwappedBackward>(table);
}

}  // namespace warpgemm::kernels
