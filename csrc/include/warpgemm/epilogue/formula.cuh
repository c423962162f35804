// The epilogue of a user's formula. warpgemm/_epilogue/source.py writes the functor, which gives:
//
//   Result             the 16-bit type of the operands
//   kInputs, kOutputs  arrays of Slot. For an epilogue, the first inputs are the products, and there is one output
//   evaluate           a function from an array of the inputs' values to one of the outputs'
#pragma once

#include <utility>

#include "warpgemm/epilogue/formula_math.cuh"
#include "warpgemm/epilogue/formula_operands.h"

namespace warpgemm::epilogue {

// Describes the inputs that follow the products.
template <class Functor, int Products>
struct FormulaTensors {
  static constexpr int kCount = sizeof(Functor::kInputs) / sizeof(Slot) - Products;

  static constexpr Slot slot(int tensor) { return Functor::kInputs[Products + tensor]; }

  // The number of tensors of a span that come before the tensor `end`.
  static constexpr int count(Span span, int end = kCount) {
    return end == 0 ? 0 : count(span, end - 1) + (slot(end - 1).span == span ? 1 : 0);
  }

  static constexpr unsigned wide_bits(Span span) {
    unsigned bits = 0;
    for (int i = 0; i < kCount; ++i) bits |= (slot(i).span == span && slot(i).is_wide ? 1U : 0U) << count(span, i);
    return bits;
  }
};

template <class Functor, int Products, class Tensors = FormulaTensors<Functor, Products>,
          class Base = FormulaOperands<Products, Tensors::wide_bits(Span::Column), Tensors::wide_bits(Span::Row)>>
struct Formula : Base {
  static constexpr InputOrder kInputOrder = InputOrder::BySubtile;
  using Operands = typename Base::template FirstOperands<Tensors::count(Span::Column), Tensors::count(Span::Row),
                                                         Tensors::count(Span::Tile)>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    if (this->saved0) {
      tile.for_each([&](auto first, auto... second) {
        first.store(this->saved0);
        (second.store(this->saved1), ...);
      });
    }
    tile.for_each([&](auto... products) { evaluate(std::make_index_sequence<Tensors::kCount>(), products...); });
  }

 private:
  template <std::size_t... Tensor, class Subtile, class... Second>
  WARPGEMM_DEVICE void evaluate(std::index_sequence<Tensor...>, Subtile first, Second... second) const {
    const typename Subtile::Fragment loaded[] = {load<Tensor>(first)..., {}};  // in order, as TMA fetches them
    if (first.is_inside()) {
#pragma unroll
      for (int i = 0; i < Subtile::kValues; ++i) {
        const float inputs[] = {first[i], second[i]..., loaded[Tensor].values[i]...};
        Functor::evaluate(inputs, &first[i]);
      }
    }
    first.store(this->output);
  }

  template <int Tensor, class Subtile>
  WARPGEMM_DEVICE auto load(Subtile subtile) const {
    constexpr Slot kSlot = Tensors::slot(Tensor);
    constexpr int kNumber = Tensors::count(kSlot.span, Tensor);
    if constexpr (kSlot.span == Span::Scalar) {
      using Stored = std::conditional_t<kSlot.is_wide, float, typename Functor::Result>;
      typename Subtile::Fragment repeated;
      for (float& value : repeated.values) value = widen(*static_cast<const Stored*>(this->scalars[kNumber].data));
      return repeated;
    } else {
      using List =
          std::conditional_t<kSlot.span == Span::Column, typename Base::Columns,
                             std::conditional_t<kSlot.span == Span::Row, typename Base::Rows, typename Base::Tiles>>;
      return List::unpack(*this, [&](const auto&... operands) { return subtile.load(numbered<kNumber>(operands...)); });
    }
  }

  template <int Number>
  static WARPGEMM_DEVICE const auto& numbered(const auto& first, const auto&... rest) {
    if constexpr (Number == 0) {
      return first;
    } else {
      return numbered<Number - 1>(rest...);
    }
  }
};

}  // namespace warpgemm::epilogue
