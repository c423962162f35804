// What a main loop is: it loads the operands of one output tile into shared memory, k-tile by k-tile, and multiplies
// them into an accumulator in registers. It knows neither which tile comes next, nor what becomes of the accumulator.
#pragma once

#include <concepts>

#include "warpgemm/core/problem.h"

namespace warpgemm::mainloop {

template <class Type>
concept Mainloop = requires {
  typename Type::Element;      // one of core/element.cuh, which gives the types of operands, accumulator and results
  typename Type::OutputTile;   // a block's M x N of the output, and the K of a k-tile
  typename Type::Accumulator;  // a warp's share of it
  typename Type::RowSums;      // warp::RowSums if the loop can give Problem::row_sums, or else warp::NoRowSums
  { Type::kAccumulators } -> std::convertible_to<int>;
  { Type::kThreads } -> std::convertible_to<int>;
  { Type::kStagesBytes } -> std::convertible_to<int>;
  { Type::kSwapsOperands } -> std::convertible_to<bool>;  // so that the accumulator is transposed
  { Type::kCanSplitInCluster } -> std::convertible_to<bool>;
  { Type::kCanSplitInWorkspace } -> std::convertible_to<bool>;
};

}  // namespace warpgemm::mainloop
