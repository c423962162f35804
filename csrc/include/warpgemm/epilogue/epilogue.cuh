// The epilogue of every kernel: from a warp's sums to the output, in registers, in fp32, rounding once.
//
// `Walk` cuts the accumulator into pieces, and `Io` moves a piece to and from memory. Each step is a pass over the
// pieces, so an absent step costs one uniform branch, and the steps' code adds up instead of multiplying.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/problem.h"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/walk.h"

namespace warpgemm::epilogue {

// `each(step)` calls `step(piece, index)` on the pieces in hand. With `StoresEarly`, a piece that needs nothing after
// its activation is stored at once, while the next is computed: up to 8% on a short K, for a copy of the store's code
// in each activation.
template <bool StoresEarly, class Each, class Io>
WARPGEMM_DEVICE void run_steps(Each each, const Gemm& gemm, Io& io) {
  if (gemm.bias) {
    each([&](auto& piece, int index) { io.scale_and_add_bias(piece, index); });
  } else if (gemm.alpha != 1) {
    each([&](auto& piece, int /*index*/) { piece.transform([&](float value) { return gemm.alpha * value; }); });
  }
  if (gemm.c) each([&](auto& piece, int index) { io.add_c(piece, index); });
  if (gemm.preactivation) each([&](auto& piece, int index) { io.store_preactivation(piece, index); });

  const bool stores_early = StoresEarly && !gemm.residual;
  with_activation(gemm.activation, [&](auto functor) {
    each([&](auto& piece, int index) {
      piece.transform([&](float value) { return functor.forward(value); });
      if (stores_early) io.store_output(piece, index);
    });
  });
  if (stores_early) return;

  if (gemm.residual) each([&](auto& piece, int index) { io.add_residual(piece, index); });
  each([&](auto& piece, int index) { io.store_output(piece, index); });
}

// The whole accumulator at once, in place and in straight-line code: the fast form.
template <class Walk, class Io>
WARPGEMM_DEVICE void finish_unrolled(typename Walk::Accumulator& sum, const Gemm& gemm, Io& io) {
  const auto each = [&](auto step) {
#pragma unroll
    for (int index = 0; index < Walk::kPieces; ++index) {
      step(Walk::piece(sum, index), index);
      arch::pin_registers(Walk::piece(sum, index).values);  // else the arithmetic is put off, and its inputs spill
    }
  };
  run_steps<true>(each, gemm, io);
}

// One piece at a time, in a loop: for an Io whose code is too long to repeat for each piece. The branches cost about
// 300 cycles a piece.
template <class Walk, class Io>
WARPGEMM_DEVICE void finish_looped(typename Walk::Accumulator& sum, const Gemm& gemm, Io& io) {
#pragma unroll 1
  for (int index = 0; index < Walk::kPieces; ++index) {
    typename Walk::Piece piece;
    Walk::copy_piece(piece, sum, index);
    run_steps<false>([&](auto step) { step(piece, index); }, gemm, io);
  }
}

}  // namespace warpgemm::epilogue
