// An activation's derivative and a bias's gradient, in one pass over the output's gradient. Rows are summed in an order
// that depends only on the sizes, with no atomics, so the same inputs give the same bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// A block takes a slab of rows, 64 columns wide: eight threads side by side, and 32 such rows of threads. With several
// slabs, a first launch leaves a row of sums for each, and a second launch adds those.
template <class Element, class GradOutput>
struct BiasActivationBackwardKernel {
  using Acc = AccOf<Element>;
  using Math = epilogue::MathFor<Element>;
  static constexpr int kThreadColumns = 8, kThreadRows = 32, kColumns = kThreadColumns * kVectorElements;
  static constexpr int kRowsAhead = 2;  // of each thread, which are on their way to L2 during the arithmetic
  static constexpr int kThreads = kThreadColumns * kThreadRows,
                       kMinBlocks = sizeof(Element) == 8 ? 1 : (sizeof(GradOutput) == 2 ? 4 : 2);
  static constexpr int kSharedBytes = kThreadRows * kColumns * sizeof(Acc);

  struct Params {
    BiasActivationBackward args;
    int slab_rows;
    Acc* slab_sums;  // slabs x columns; null if the sums are final
  };

  // Enough slabs to fill a large GPU several times over, but none so short that its sums cost as much as its rows.
  static int slab_rows(int rows, int columns) {
    const int slabs = ceil_div(4096, std::max(ceil_div(columns, kColumns), 1));
    return round_up(std::max(rows / slabs, 256), 2 * kThreadRows);
  }

  static int slabs(int rows, int columns) {
    return static_cast<int>(std::max<std::int64_t>(ceil_div<std::int64_t>(rows, slab_rows(rows, columns)), 1));
  }

  // The elements of scratch that `launch` needs.
  static std::int64_t scratch_size(const BiasActivationBackward& args) {
    const int count = slabs(args.rows, args.columns);
    return args.bias_gradient && count > 1 ? std::int64_t{count} * args.columns : 0;
  }

  static cudaError_t launch(const BiasActivationBackward& args, Acc* scratch, const kernel::Queue& queue) {
    const int count = slabs(args.rows, args.columns), width = ceil_div(args.columns, kColumns);
    Acc* slab_sums = scratch_size(args) > 0 ? scratch : nullptr;
    const cudaError_t error = kernel::launch<BiasActivationBackwardKernel>(
        {args, slab_rows(args.rows, args.columns), slab_sums}, {.blocks = count * width}, queue);
    if (error != cudaSuccess || slab_sums == nullptr) return error;

    const BiasActivationBackward total{.rows = count,
                                       .columns = args.columns,
                                       .grad_output = {slab_sums, ElementTraits<Acc>::kType, 0, args.columns, 1},
                                       .bias_gradient = args.bias_gradient};
    return kernel::launch<BiasActivationBackwardKernel<Element, Acc>>({total, count, nullptr}, {.blocks = width},
                                                                      queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
    arch::pdl_wait();
    const BiasActivationBackward& args = params.args;
    const int width = ceil_div(args.columns, kColumns), thread = static_cast<int>(threadIdx.x);
    const int slab = static_cast<int>(blockIdx.x / width),
              block_column = static_cast<int>(blockIdx.x % width) * kColumns;
    const int first_row = slab * params.slab_rows;
    const int end_row = first_row + min(params.slab_rows, args.rows - first_row);

    Acc sums[kVectorElements] = {};
    const Position first{0, first_row + thread / kThreadColumns,
                         block_column + thread % kThreadColumns * kVectorElements};
    epilogue::with_activation<Math>(args.activation, [&](auto functor) {
#pragma unroll 1
      for (Position at = first; at.row < end_row; at.row += kThreadRows) {
        differentiate(functor, args, at, end_row, sums);
      }
    });
    if (!args.bias_gradient) return;

    auto* table = reinterpret_cast<Acc*>(shared);  // kThreadRows x kColumns
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) table[thread * kVectorElements + i] = sums[i];
    __syncthreads();
    const int column = block_column + thread;
    if (thread >= kColumns || column >= args.columns) return;
    Acc total = 0;
    for (int row = 0; row < kThreadRows; ++row) total += table[row * kColumns + thread];
    if (params.slab_sums != nullptr) {
      params.slab_sums[std::int64_t{slab} * args.columns + column] = total;
    } else {
      assign(*args.bias_gradient.at<Element>({0, 0, column}), total);
    }
  }

 private:
  template <class Functor>
  static WARPGEMM_DEVICE void differentiate(Functor functor, const BiasActivationBackward& args, Position at,
                                            int end_row, Acc (&sums)[kVectorElements]) {
    const bool is_activated = args.activation != Activation::None;
    if (end_row - at.row > kRowsAhead * kThreadRows && at.column < args.columns) {
      const Position ahead = at.moved(kRowsAhead * kThreadRows, 0);
      arch::prefetch_to_l2(args.grad_output.at<GradOutput>(ahead));
      if (is_activated) arch::prefetch_to_l2(args.preactivation.at<Element>(ahead));
    }
    const auto grad_output = Vector<GradOutput>::load(args.grad_output, at, args.columns);
    const auto saved = is_activated ? Vector<Element>::load(args.preactivation, at, args.columns) : Vector<Element>{};
    Acc gradient[kVectorElements];
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      gradient[i] = functor.backward(widen(saved.elements[i]), widen(grad_output.elements[i]));
      sums[i] += gradient[i];
    }
    if (args.gradient) Vector<Element>::rounded(gradient).store(args.gradient, at, args.columns);
  }
};

}  // namespace warpgemm::pass
