// What an epilogue is: a struct that owns its arguments, lists which of them are matrices, and has a function `apply`.
//
//   struct AddResidual : epilogue::Defaults {
//     epilogue::TileInput<"residual"> residual;
//     epilogue::TileOutput<"output"> output;
//     using Operands = epilogue::OperandList<&AddResidual::residual, &AddResidual::output>;
//
//     __device__ void apply(auto& tile) const {
//       tile.combine(residual, [](float acc, float value) { return acc + value; });
//       tile.store(output);
//     }
//   };
//
// The kernels derive their tensor maps, shared memory and alignment checks from that list, and the planner its byte
// counts. epilogue/tile.cuh describes `tile`. This header needs no nvcc, so that host code can fill an epilogue in.
#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "warpgemm/core/matrix.h"

namespace warpgemm::epilogue {

enum class OperandKind : std::uint8_t { TileInput, TileOutput, PerRow, PerColumn, RowReduction };

// The type of an operand's elements in memory.
enum class Precision : std::uint8_t {
  Result,       // that of the kernel's results, such as bf16
  Accumulator,  // that of its accumulator, such as fp32
  Either,       // whichever of the two the Matrix names at run time
};

// Gives each of an epilogue's operands a type of its own, by which a kernel finds its tensor map or shared memory.
template <int Size>
struct Name {
  char text[Size] = {};

  constexpr Name(const char (&literal)[Size]) {
    for (int i = 0; i < Size; ++i) text[i] = literal[i];
  }
};

// An operand whose `data` is null is absent, and `apply` must then leave it alone.
template <OperandKind Kind, Name Tag, Precision Stored>
struct Operand : Matrix {
  static constexpr OperandKind kKind = Kind;
  static constexpr Precision kPrecision = Stored;
  static constexpr bool kIsVector = Kind == OperandKind::PerRow || Kind == OperandKind::PerColumn;
  static constexpr bool kIsTile = Kind == OperandKind::TileInput || Kind == OperandKind::TileOutput;

  Operand() = default;
  Operand(const Matrix& matrix) : Matrix(matrix) {
    if (Kind == OperandKind::PerRow) column_stride = 0;
    if (Kind == OperandKind::PerColumn) row_stride = 0;
  }
};

// Matrices of the output's shape, m x n.
template <Name Tag, Precision Stored = Precision::Result>
using TileInput = Operand<OperandKind::TileInput, Tag, Stored>;
template <Name Tag, Precision Stored = Precision::Result>
using TileOutput = Operand<OperandKind::TileOutput, Tag, Stored>;

// An output that has only some of the columns, for an epilogue that kRequiresTma. Only tiles that begin among those
// columns may be stored to it.
template <Name Tag>
struct ColumnRangeOutput : TileOutput<Tag> {
  int first_column = 0, columns = 0;
};

// Inputs with one value for each row of the output, m x 1, or for each column, 1 x n.
template <Name Tag, Precision Stored = Precision::Result>
using PerRow = Operand<OperandKind::PerRow, Tag, Stored>;
template <Name Tag, Precision Stored = Precision::Result>
using PerColumn = Operand<OperandKind::PerColumn, Tag, Stored>;

// The columns of the output that one element of a RowReduction covers.
inline constexpr int kReducedColumns = 64;

// An output of m x ceil(n / kReducedColumns) partial results, which the caller combines. They do not depend on the
// kernel's tile, so that a row gets the same bits in any batch. `Reduce` has a `kIdentity` and an `operator()`.
// It may name a struct `Partial` of up to three accumulators, made from one value, whose `result()` is what is stored.
template <Name Tag, class Reduce>
struct RowReduction : Operand<OperandKind::RowReduction, Tag, Precision::Accumulator> {
  using Function = Reduce;
  using Operand<OperandKind::RowReduction, Tag, Precision::Accumulator>::Operand;
};

struct Sum {
  static constexpr int kIdentity = 0;

  template <class Acc>
  WARPGEMM_HOST_DEVICE Acc operator()(Acc first, Acc second) const {
    return first + second;
  }
};

template <class Type, class Owner>
Type member_type(Type Owner::*);

// An epilogue's operands, as pointers to its members, in the order in which `apply` first uses them.
template <auto... Members>
struct OperandList {
  template <auto... First>
  using After = OperandList<First..., Members...>;

  // The number of operands of a kind; with `Until`, only of those that are listed before the operand of that type.
  template <class Until = void>
  static WARPGEMM_HOST_DEVICE constexpr int count(OperandKind kind) {
    int total = 0;
    bool is_before = true;
    ((is_before = is_before && !std::is_same_v<decltype(member_type(Members)), Until>,
      total += is_before && decltype(member_type(Members))::kKind == kind ? 1 : 0),
     ...);
    return total;
  }

  // Calls `use` once, with all of them.
  WARPGEMM_CALLS_EITHER
  template <class AnyEpilogue, class Use>
  static WARPGEMM_HOST_DEVICE auto unpack(AnyEpilogue& epilogue, Use use) {
    return use(epilogue.*Members...);
  }

  template <class AnyEpilogue, class Use>
  static void for_each(AnyEpilogue& epilogue, Use use) {
    (use(epilogue.*Members), ...);
  }
};

// How `apply` reads its tile inputs. On Hopper, TMA fetches them ahead in that order.
enum class InputOrder : std::uint8_t {
  // It reads each one that is present with a `tile.combine` of its own. Loads and stores then share all the buffers.
  ByOperand,
  // For each subtile, it reads all of them, in the order of the list. Loads and stores have separate buffers.
  BySubtile,
};

// The base of an epilogue, which overrides what it needs to.
struct Defaults {
  // With two, the main loop also multiplies by Problem::b2, and a thread holds both results for each of its outputs.
  static constexpr int kAccumulators = 1;
  static constexpr InputOrder kInputOrder = InputOrder::ByOperand;
  // Whether its Hopper kernels are built without DirectIo, and so serve only the calls that satisfy `can_use_tma`.
  static constexpr bool kRequiresTma = false;
  // Whether its outputs' rows have room up to a whole vector, which TMA then fills.
  static constexpr bool kHasPaddedRows = false;
};

template <class Type>
concept Epilogue = std::derived_from<Type, Defaults> && std::is_trivially_copyable_v<Type> && requires {
  { Type::Operands::count(OperandKind::TileOutput) } -> std::same_as<int>;
};

// Whether TMA can move all the epilogue's tiles: it takes 16-bit rows that consist of whole, aligned vectors.
template <Epilogue AnyEpilogue>
bool can_use_tma(const AnyEpilogue& epilogue, Extent output, DataType result_type) {
  bool can = size_of(result_type) == 2 &&
             (AnyEpilogue::kHasPaddedRows || std::int64_t{output.columns} * 2 % kVectorBytes == 0);
  AnyEpilogue::Operands::for_each(epilogue, [&]<class Type>(const Type& operand) {
    if (!operand) {
      can = can && (Type::kKind != OperandKind::TileInput || AnyEpilogue::kInputOrder == InputOrder::ByOperand);
    } else if (Type::kIsTile) {
      can = can && operand.type == result_type && has_vector_rows(operand, output);
    } else if (Type::kPrecision == Precision::Either) {
      can = can && operand.type == result_type;
    }
  });
  return can;
}

// For the part of the output from `origin` on, whose column is a multiple of kReducedColumns.
template <Epilogue AnyEpilogue>
AnyEpilogue part_from(AnyEpilogue epilogue, Position origin) {
  AnyEpilogue::Operands::for_each(epilogue, [&]<class Type>(Type& operand) {
    const int columns_each = Type::kKind == OperandKind::RowReduction ? kReducedColumns : 1;
    static_cast<Matrix&>(operand) = operand.from(origin.row, origin.column / columns_each);
  });
  return epilogue;
}

// For a kernel that swaps its operands, and so holds the accumulator transposed.
template <Epilogue AnyEpilogue>
AnyEpilogue transposed(AnyEpilogue epilogue) {
  AnyEpilogue::Operands::for_each(epilogue, [](Matrix& operand) { operand = operand.transposed(); });
  return epilogue;
}

}  // namespace warpgemm::epilogue
