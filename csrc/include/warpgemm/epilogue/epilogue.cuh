// The epilogue of every kernel: takes a warp's accumulator through its steps, in the pieces that a `Walk` cuts.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/steps.cuh"
#include "warpgemm/epilogue/walk.h"

namespace warpgemm::epilogue {

// The whole accumulator at once, in place and in straight-line code: the fast form.
template <Fusion Kind, class Walk, class Activations, class Io>
WARPGEMM_DEVICE void finish_unrolled(typename Walk::Accumulator& sum, const Gemm& gemm, const Activations& activations,
                                     Io& io) {
  const auto each = [&](auto step) {
#pragma unroll
    for (int index = 0; index < Walk::kIterations; ++index) {
      if constexpr (Kind == Fusion::Gated) {
        step(Walk::piece(sum, index), Walk::piece(sum, index, 1), index);
        arch::pin_registers(Walk::piece(sum, index, 1).values);
      } else {
        step(Walk::piece(sum, index), index);
      }
      arch::pin_registers(Walk::piece(sum, index).values);  // else the arithmetic is put off, and its inputs spill
    }
  };
  run_steps<Kind, true>(each, gemm, activations, io);
}

// One piece at a time, in a loop: for an Io whose code is too long to repeat for each piece. The branches cost about
// 300 cycles a piece. `scratch` is the warp's own Walk::kScratchBytes of shared memory.
template <Fusion Kind, class Walk, class Accumulator, class Activations, class Io>
WARPGEMM_DEVICE void finish_looped(Accumulator& sum, const Gemm& gemm, const Activations& activations, Io& io,
                                   char* scratch = nullptr) {
#pragma unroll 1
  for (int index = 0; index < Walk::kIterations; ++index) {
    typename Walk::Piece piece;
    Walk::copy_piece(piece, sum, index, scratch);
    if constexpr (Kind == Fusion::Gated) {
      typename Walk::Piece up;
      Walk::template copy_piece<1>(up, sum, index);
      run_steps<Kind, false>([&](auto step) { step(piece, up, index); }, gemm, activations, io);
    } else {
      run_steps<Kind, false>([&](auto step) { step(piece, index); }, gemm, activations, io);
    }
  }
}

}  // namespace warpgemm::epilogue
