// The `tile` that an epilogue's `apply` works on: a warp's accumulator, which stays in registers, cut into subtiles.
//
// `apply` is a sequence of steps, each of which runs over all the subtiles that the tile has in hand. An optional step
// then costs one uniform branch, and the code of the steps adds up instead of multiplying. The same `apply` serves a
// tile in two forms: unrolled, with the whole accumulator in hand, and looped, with one subtile at a time.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// A thread's values of one subtile. `Io` moves them between registers and global memory.
template <class Io>
struct Subtile {
  using Fragment = typename Io::Fragment;
  static constexpr int kValues = Fragment::kValues;

  Fragment& fragment;
  int index;
  Io& io;

  WARPGEMM_DEVICE auto& operator[](int i) const { return fragment.values[i]; }

  // Whether any of its columns is in the output. A branch on this also keeps ptxas from interleaving the subtiles of a
  // long step, for which a large accumulator leaves no registers.
  WARPGEMM_DEVICE bool is_inside() const { return io.is_inside(index); }

  // Value i lies in the Problem's column `first_column() + column_offset(i)`. An epilogue that asks must not be cut by
  // plan/last_wave.h.
  WARPGEMM_DEVICE int first_column() const { return io.first_column(index); }
  static WARPGEMM_DEVICE constexpr int column_offset(int i) { return Fragment::column(0, i); }

  // Replaces each value by `function(value)`.
  WARPGEMM_DEVICE void transform(auto function) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) fragment.values[i] = function(fragment.values[i]);
  }

  // Replaces each value by `function(value, the operand's element for it)`.
  WARPGEMM_DEVICE void combine(const auto& operand, auto function) const {
    io.read(operand, index, [&](int i, auto element) { fragment.values[i] = function(fragment.values[i], element); });
  }

  // The operand's elements for this subtile, in `values`. Those outside the output have no meaning.
  WARPGEMM_DEVICE Fragment load(const auto& operand) const {
    Fragment loaded{};
    io.read(operand, index, [&](int i, auto element) { loaded.values[i] = element; });
    return loaded;
  }

  // Rounds the values, or others that stand in their place, and writes them to a TileOutput.
  WARPGEMM_DEVICE void store(const auto& operand) const { io.write(operand, index, fragment); }
  WARPGEMM_DEVICE void store(const auto& operand, const Fragment& other) const { io.write(operand, index, other); }

  // Feeds `function(value)` of each value to a RowReduction. It must be called once for every subtile.
  WARPGEMM_DEVICE void reduce_rows(const auto& operand, auto function) const {
    io.reduce_rows(operand, index, fragment, function);
  }
};

// The steps that act on every subtile of the first accumulator. `Tile::for_each(step)` is the general step: it calls
// `step` with one Subtile of each accumulator.
template <class Tile, class Io>
struct TileSteps {
  using Result = typename Io::Result;
  using Math = MathFor<Result>;
  using Acc = typename Math::Real;

  WARPGEMM_DEVICE void transform(auto function) {
    static_cast<Tile*>(this)->for_each([&](auto subtile, auto...) { subtile.transform(function); });
  }
  WARPGEMM_DEVICE void combine(const auto& operand, auto function) {
    static_cast<Tile*>(this)->for_each([&](auto subtile, auto...) { subtile.combine(operand, function); });
  }
  WARPGEMM_DEVICE void store(const auto& operand) {
    static_cast<Tile*>(this)->for_each([&](auto subtile, auto...) { subtile.store(operand); });
  }
  WARPGEMM_DEVICE void reduce_rows(const auto& operand, auto function) {
    static_cast<Tile*>(this)->for_each([&](auto subtile, auto...) { subtile.reduce_rows(operand, function); });
  }
};

// The whole accumulator, in place and in straight-line code: the fast form.
template <class Iterator, class Io, ActivationSet Activations>
class UnrolledTile : public TileSteps<UnrolledTile<Iterator, Io, Activations>, Io> {
 public:
  static constexpr bool kIsUnrolled = true;
  static constexpr ActivationSet kActivations = Activations;

  WARPGEMM_DEVICE UnrolledTile(typename Iterator::Accumulator& acc, Io& io) : acc_(acc), io_(io) {}

  // Pinning keeps the compiler from postponing the step's arithmetic, whose inputs would then spill.
  WARPGEMM_DEVICE void for_each(auto step) {
#pragma unroll
    for (int index = 0; index < Iterator::kIterations; ++index) {
      if (index >= io_.subtiles()) break;
      auto& first = Iterator::subtile(acc_, index);
      if constexpr (Iterator::kAccumulators == 2) {
        auto& second = Iterator::subtile(acc_, index, 1);
        step(Subtile<Io>{first, index, io_}, Subtile<Io>{second, index, io_});
        arch::pin_registers(second.values);
      } else {
        step(Subtile<Io>{first, index, io_});
      }
      arch::pin_registers(first.values);
    }
  }

  // Where the warp's accumulator begins in the output.
  WARPGEMM_DEVICE Position origin() const { return io_.origin(); }

  // For a step that needs whole rows of the tile: calls `step(a warp::Fragment of the tile's width, its position)`.
  WARPGEMM_DEVICE void for_each_fragment(auto step) {
#pragma unroll
    for (int i = 0; i < Iterator::Accumulator::kFragments; ++i) {
      step(acc_.fragments[i], origin().moved(i * Iterator::Accumulator::kFragmentStride, 0));
      arch::pin_registers(acc_.fragments[i].values);
    }
  }

 private:
  typename Iterator::Accumulator& acc_;
  Io& io_;
};

// A copy of one subtile of each accumulator.
template <class Io, int Accumulators>
class LoopedTile : public TileSteps<LoopedTile<Io, Accumulators>, Io> {
 public:
  static constexpr bool kIsUnrolled = false;
  static constexpr ActivationSet kActivations = ActivationSet::All;

  typename Io::Fragment fragments[Accumulators];

  WARPGEMM_DEVICE LoopedTile(int index, Io& io) : index_(index), io_(io) {}

  WARPGEMM_DEVICE void for_each(auto step) {
    if constexpr (Accumulators == 2) {
      step(Subtile<Io>{fragments[0], index_, io_}, Subtile<Io>{fragments[1], index_, io_});
    } else {
      step(Subtile<Io>{fragments[0], index_, io_});
    }
  }

 private:
  int index_;
  Io& io_;
};

// Applies an epilogue to one subtile at a time, for an Io whose code is too long to unroll. The branches cost about
// 300 cycles a subtile. `scratch` is the warp's own Iterator::kScratchBytes of shared memory.
template <class Iterator, Epilogue AnyEpilogue, class Accumulator, class Io>
WARPGEMM_DEVICE void apply_in_loop(const AnyEpilogue& epilogue, Accumulator& acc, Io& io, char* scratch = nullptr) {
#pragma unroll 1
  for (int index = 0; index < Iterator::kIterations; ++index) {
    LoopedTile<Io, AnyEpilogue::kAccumulators> tile(index, io);
    Iterator::copy_subtile(tile.fragments[0], acc, index, scratch);
    if constexpr (AnyEpilogue::kAccumulators == 2) Iterator::template copy_subtile<1>(tile.fragments[1], acc, index);
    epilogue.apply(tile);
  }
}

}  // namespace warpgemm::epilogue
