// The epilogue of every kernel: from a warp's sums to the output, in registers, at the sums' precision, rounding once.
//
// `Walk` cuts the accumulator into pieces, and `Io` moves a piece to and from memory. Each step is a pass over the
// pieces, so an absent step costs one uniform branch, and the steps' code adds up instead of multiplying.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/problem.h"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/walk.h"

namespace warpgemm::epilogue {

// A kernel's activation is whichever of the library's Gemm::activation names...
struct BuiltIn {
  template <class Math, class Use>
  WARPGEMM_DEVICE void with_functor(const Gemm& gemm, Use use) const {
    with_activation<Math>(gemm.activation, use);
  }
};

// ...or always one functor, which has `Sum forward(Sum) const` and may carry run-time values.
template <class Functor>
struct Always {
  Functor functor;

  template <class Math, class Use>
  WARPGEMM_DEVICE void with_functor(const Gemm& /*gemm*/, Use use) const {
    use(functor);
  }
};

// `each(step)` calls `step(piece, index)` on the pieces in hand. With `StoresEarly`, a piece that needs nothing after
// its activation is stored at once, while the next is computed: up to 8% on a short K, for a copy of the store's code
// in each activation.
template <bool StoresEarly, class Each, class Activations, class Io>
WARPGEMM_DEVICE void run_steps(Each each, const Gemm& gemm, const Activations& activations, Io& io) {
  using Math = MathFor<typename Io::Result>;
  using Sum = typename Math::Real;
  const Sum alpha = gemm.alpha.as<Sum>();

  if (gemm.bias) {
    each([&](auto& piece, int index) { io.scale_and_add_bias(piece, index); });
  } else if (alpha != 1) {
    each([&](auto& piece, int /*index*/) { piece.transform([&](Sum value) { return alpha * value; }); });
  }
  if (gemm.c) each([&](auto& piece, int index) { io.add_c(piece, index); });
  if (gemm.preactivation) each([&](auto& piece, int index) { io.store_preactivation(piece, index); });

  const bool stores_early = StoresEarly && !gemm.residual;
  activations.template with_functor<Math>(gemm, [&](auto functor) {
    each([&](auto& piece, int index) {
      piece.transform([&](Sum value) { return functor.forward(value); });
      if (stores_early) io.store_output(piece, index);
    });
  });
  if (stores_early) return;

  if (gemm.residual) each([&](auto& piece, int index) { io.add_residual(piece, index); });
  each([&](auto& piece, int index) { io.store_output(piece, index); });
}

// The whole accumulator at once, in place and in straight-line code: the fast form.
template <class Walk, class Activations, class Io>
WARPGEMM_DEVICE void finish_unrolled(typename Walk::Accumulator& sum, const Gemm& gemm, const Activations& activations,
                                     Io& io) {
  const auto each = [&](auto step) {
#pragma unroll
    for (int index = 0; index < Walk::kIterations; ++index) {
      step(Walk::piece(sum, index), index);
      arch::pin_registers(Walk::piece(sum, index).values);  // else the arithmetic is put off, and its inputs spill
    }
  };
  run_steps<true>(each, gemm, activations, io);
}

// One piece at a time, in a loop: for an Io whose code is too long to repeat for each piece. The branches cost about
// 300 cycles a piece. `scratch` is the warp's own Walk::kScratchBytes of shared memory.
template <class Walk, class Accumulator, class Activations, class Io>
WARPGEMM_DEVICE void finish_looped(Accumulator& sum, const Gemm& gemm, const Activations& activations, Io& io,
                                   char* scratch = nullptr) {
#pragma unroll 1
  for (int index = 0; index < Walk::kIterations; ++index) {
    typename Walk::Piece piece;
    Walk::copy_piece(piece, sum, index, scratch);
    run_steps<false>([&](auto step) { step(piece, index); }, gemm, activations, io);
  }
}

}  // namespace warpgemm::epilogue
