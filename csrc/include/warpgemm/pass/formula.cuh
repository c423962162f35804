// A user's formula as a pass: its backward pass, and its forward pass after a product that is ATen's. A warp takes one
// row of the block's columns at a time. All sums have a fixed order. epilogue/formula.cuh says what the functor gives.
#pragma once

#include <utility>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/formula_math.cuh"
#include "warpgemm/epilogue/formula_operands.h"
#include "warpgemm/pass/formula_arguments.h"
#include "warpgemm/pass/row_group.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

template <class Functor>
class FormulaPass {
  using Span = epilogue::Span;
  using Values = float[kVectorElements];
  static constexpr int kInputs = sizeof(Functor::kInputs) / sizeof(epilogue::Slot);
  static constexpr int kOutputs = sizeof(Functor::kOutputs) / sizeof(epilogue::Slot);

 public:
  using Params = FormulaArguments;
  static constexpr int kThreads = Params::kThreads,
                       kMinBlocks = kInputs + kOutputs <= 5 ? 3 : (kInputs + kOutputs <= 10 ? 2 : 1);

  static WARPGEMM_DEVICE void run(const Params& args, char* shared) {
    const int row_block = blockIdx.x / args.column_blocks(), column_block = blockIdx.x % args.column_blocks();
    const int first_row = row_block * Params::kBlockRows, end_row = min(first_row + Params::kBlockRows, args.rows);
    Position at{0, first_row + arch::warp_id(),
                column_block * Params::kBlockColumns + arch::lane_id() * kVectorElements};
    arch::pdl_wait();

    Values inputs[kInputs], sums[kOutputs] = {};
    each_input([&]<int I, Span Of, class Stored>() {
      if constexpr (Of == Span::Scalar || Of == Span::Column)
        load<Of, Stored>(inputs[I], args.inputs[I], at, args.columns);
    });
#pragma unroll 1
    for (; at.row < end_row; at.row += kWarps) {
      Values outputs[kOutputs];
      each_input([&]<int I, Span Of, class Stored>() {
        if (Of == Span::Tile && at.row + kRowsAhead < end_row && at.column < args.columns)
          arch::prefetch_to_l2(args.inputs[I].template at<Stored>(at.moved(kRowsAhead, 0)));
      });
      each_input([&]<int I, Span Of, class Stored>() {
        if constexpr (Of == Span::Row || Of == Span::Tile)
          load<Of, Stored>(inputs[I], args.inputs[I], at, args.columns);
      });
      evaluate(inputs, outputs);
      each_output([&]<int I, Span Of, class Stored>() {
        if constexpr (Of == Span::Tile) {
          Vector<Stored>::rounded(outputs[I]).store(args.outputs[I], at, args.columns);
        } else if constexpr (Of == Span::Row) {
          const float sum = sum_of_row(outputs[I], args.columns - at.column);
          if (arch::lane_id() == 0) *args.outputs[I].template at<float>({0, at.row, column_block}) = sum;
        } else {
#pragma unroll
          for (int i = 0; i < kVectorElements; ++i) sums[I][i] += outputs[I][i];
        }
      });
    }
    each_output([&]<int I, Span Of, class Stored>() {
      if constexpr (Of == Span::Scalar || Of == Span::Column) {
        const float sum = sum_over_warps(sums[I], reinterpret_cast<float*>(shared));
        const int column = column_block * Params::kBlockColumns + static_cast<int>(threadIdx.x);
        if (column < args.columns) *args.outputs[I].template at<float>({0, row_block, column}) = sum;
      }
    });
  }

 private:
  static constexpr int kWarps = kThreads / kWarpSize, kRowsAhead = 2 * kWarps;
  static_assert(Params::kBlockColumns == kWarpSize * kVectorElements && Params::kBlockColumns == kThreads);

  // They call `use<number, span, stored type>()` for each.
  template <const auto& Slots, std::size_t... I>
  static WARPGEMM_DEVICE void each(std::index_sequence<I...>, auto use) {
    (use.template operator()<I, Slots[I].span, std::conditional_t<Slots[I].is_wide, float, typename Functor::Result>>(),
     ...);
  }
  static WARPGEMM_DEVICE void each_input(auto use) { each<Functor::kInputs>(std::make_index_sequence<kInputs>(), use); }
  static WARPGEMM_DEVICE void each_output(auto use) {
    each<Functor::kOutputs>(std::make_index_sequence<kOutputs>(), use);
  }

  template <Span Of, class Stored>
  static WARPGEMM_DEVICE void load(Values& to, const Matrix& from, Position at, int columns) {
    if constexpr (Of == Span::Tile || Of == Span::Column) {
      Vector<Stored>::load(from, {0, Of == Span::Tile ? at.row : 0, at.column}, columns).widen_to(to);
    } else {
      for (float& value : to) value = widen(*from.row_start<Stored>(Of == Span::Row ? at.row : 0));
    }
  }

  static WARPGEMM_DEVICE void evaluate(const Values (&inputs)[kInputs], Values (&outputs)[kOutputs]) {
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      float in[kInputs], out[kOutputs];
#pragma unroll
      for (int j = 0; j < kInputs; ++j) in[j] = inputs[j][i];
      Functor::evaluate(in, out);
#pragma unroll
      for (int j = 0; j < kOutputs; ++j) outputs[j][i] = out[j];
    }
  }

  // Of the warp's values. Those of a lane from `count` on lie outside the matrix, and may be NaN.
  static WARPGEMM_DEVICE float sum_of_row(const Values& values, int count) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) sum += i < count ? values[i] : 0;
    return sum_over_lanes(sum, kWarpSize);
  }

  // Each thread gets the total of one of the block's columns.
  static WARPGEMM_DEVICE float sum_over_warps(const Values& values, float* table) {
    __syncthreads();
    Vector<float>::rounded(values).store_whole(table + threadIdx.x * kVectorElements);
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += table[warp * Params::kBlockColumns + threadIdx.x];
    return sum;
  }
};

}  // namespace warpgemm::pass
