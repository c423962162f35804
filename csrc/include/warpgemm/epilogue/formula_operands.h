// The arguments of a user's formula, which is compiled at run time. The host fills them in without knowing the formula:
// every formula's epilogue derives from this one struct, adds no member, and lists the operands that it uses.
#pragma once

#include <cstdint>
#include <string_view>

#include "warpgemm/epilogue/operands.h"

namespace warpgemm::kernel {
class CompiledKernels;
}

namespace warpgemm::epilogue {

// What a tensor has one value for: the whole output, each column, each row, or each element.
enum class Span : std::uint8_t { Scalar, Column, Row, Tile };

// One of a formula's inputs or outputs.
struct Slot {
  Span span;
  bool is_wide;  // stored as fp32, rather than in the type of the operands
};

inline constexpr int kMostOfEachSpan = 4;

// Each bit of `WideColumns` and `WideRows` makes one of those vectors fp32.
template <int Products, unsigned WideColumns = 0, unsigned WideRows = 0>
struct FormulaOperands : Defaults {
  static constexpr std::string_view kName = Products == 1 ? "formula" : "gated_formula";
  static constexpr int kAccumulators = Products;

  template <unsigned Bits, int Number>
  static constexpr Precision kOf = (Bits >> unsigned{Number} & 1U) != 0 ? Precision::Accumulator : Precision::Result;

  PerColumn<"column0", kOf<WideColumns, 0>> column0;
  PerColumn<"column1", kOf<WideColumns, 1>> column1;
  PerColumn<"column2", kOf<WideColumns, 2>> column2;
  PerColumn<"column3", kOf<WideColumns, 3>> column3;
  PerRow<"row0", kOf<WideRows, 0>> row0;
  PerRow<"row1", kOf<WideRows, 1>> row1;
  PerRow<"row2", kOf<WideRows, 2>> row2;
  PerRow<"row3", kOf<WideRows, 3>> row3;
  TileInput<"tile0", Precision::Either> tile0;
  TileInput<"tile1", Precision::Either> tile1;
  TileInput<"tile2", Precision::Either> tile2;
  TileInput<"tile3", Precision::Either> tile3;
  TileOutput<"saved0"> saved0;  // optional: the products, for backward
  TileOutput<"saved1"> saved1;
  TileOutput<"output", Precision::Either> output;
  Matrix scalars[kMostOfEachSpan];

  kernel::CompiledKernels* kernels = nullptr;  // on the host

  using Self = FormulaOperands;
  using Columns = OperandList<&Self::column0, &Self::column1, &Self::column2, &Self::column3>;
  using Rows = OperandList<&Self::row0, &Self::row1, &Self::row2, &Self::row3>;
  using Tiles = OperandList<&Self::tile0, &Self::tile1, &Self::tile2, &Self::tile3>;
  using Outputs = OperandList<&Self::saved0, &Self::saved1, &Self::output>;

  // `List` with the first `Count` of another list's operands before its own.
  template <int Count, class Other, class List>
  struct Prefixed {
    using Type = List;
  };
  template <int Count, auto First, auto... Rest, class List>
    requires(Count > 0)
  struct Prefixed<Count, OperandList<First, Rest...>, List> {
    using Type = typename Prefixed<Count - 1, OperandList<Rest...>, List>::Type::template After<First>;
  };

  template <int ColumnCount, int RowCount, int TileCount>
  using FirstOperands = typename Prefixed<
      ColumnCount, Columns,
      typename Prefixed<RowCount, Rows, typename Prefixed<TileCount, Tiles, Outputs>::Type>::Type>::Type;

  using Operands = FirstOperands<kMostOfEachSpan, kMostOfEachSpan, kMostOfEachSpan>;

  // The operand of a span that has this number.
  [[nodiscard]] Matrix& input(Span span, int number) {
    const auto numbered = [&](auto&... operands) {
      return std::array<Matrix*, kMostOfEachSpan>{&operands...}.at(number);
    };
    if (span == Span::Scalar) return scalars[number];
    if (span == Span::Column) return *Columns::unpack(*this, numbered);
    return span == Span::Row ? *Rows::unpack(*this, numbered) : *Tiles::unpack(*this, numbered);
  }
};

}  // namespace warpgemm::epilogue
