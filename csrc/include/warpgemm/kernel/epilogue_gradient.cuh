// An activation's derivative and a bias's gradient, in one pass over the incoming gradient. Rows are summed in an order
// that depends only on the sizes, with no atomics, so the same inputs give the same bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

// A block takes a slab of rows, 64 columns wide: eight threads side by side, and 32 such rows of threads. With several
// slabs, a first launch leaves a row of sums for each, and a second launch adds those.
template <class Element, class Incoming>
struct EpilogueGradientKernel {
  using Sum = SumOf<Element>;
  using Math = epilogue::MathFor<Element>;
  static constexpr int kThreadColumns = 8, kThreadRows = 32, kColumns = kThreadColumns * kVectorElements;
  static constexpr int kRowsInFlight = sizeof(Element) == 2 ? 2 : 1;  // for each thread
  static constexpr int kThreads = kThreadColumns * kThreadRows, kMinBlocks = sizeof(Element) == 8 ? 1 : 2;
  static constexpr int kSharedBytes = kThreadRows * kColumns * sizeof(Sum);

  struct Parameters {
    EpilogueGradient problem;
    int slab_rows;
    Sum* slab_sums;  // slabs x columns; null if the sums are final
  };

  // Enough slabs to fill a large GPU several times over, but none so short that its sums cost as much as its rows.
  static int slab_rows(int rows, int columns) {
    const int slabs = ceil_div(4096, std::max(ceil_div(columns, kColumns), 1));
    return round_up(std::max(rows / slabs, 256), kThreadRows * kRowsInFlight);
  }

  static int slabs(int rows, int columns) {
    return static_cast<int>(std::max<std::int64_t>(ceil_div<std::int64_t>(rows, slab_rows(rows, columns)), 1));
  }

  // The sums of scratch that `launch` needs.
  static std::int64_t scratch_size(const EpilogueGradient& problem) {
    const int count = slabs(problem.rows, problem.columns);
    return problem.bias_gradient && count > 1 ? std::int64_t{count} * problem.columns : 0;
  }

  static cudaError_t launch(const EpilogueGradient& problem, Sum* scratch, const Queue& queue) {
    const int count = slabs(problem.rows, problem.columns), width = ceil_div(problem.columns, kColumns);
    Sum* slab_sums = scratch_size(problem) > 0 ? scratch : nullptr;
    const cudaError_t error = kernel::launch<EpilogueGradientKernel>(
        {problem, slab_rows(problem.rows, problem.columns), slab_sums}, {.blocks = count * width}, queue);
    if (error != cudaSuccess || slab_sums == nullptr) return error;

    const EpilogueGradient total{.rows = count,
                                 .columns = problem.columns,
                                 .incoming = {slab_sums, ElementTraits<Sum>::kType, 0, problem.columns, 1},
                                 .bias_gradient = problem.bias_gradient};
    return kernel::launch<EpilogueGradientKernel<Element, Sum>>({total, count, nullptr}, {.blocks = width}, queue);
  }

  static WARPGEMM_DEVICE void run(const Parameters& parameters, char* shared) {
    arch::follow_previous_grid();
    const EpilogueGradient& problem = parameters.problem;
    const int width = ceil_div(problem.columns, kColumns), thread = static_cast<int>(threadIdx.x);
    const int slab = static_cast<int>(blockIdx.x / width),
              block_column = static_cast<int>(blockIdx.x % width) * kColumns;
    const int first_row = slab * parameters.slab_rows;
    const int end_row = first_row + min(parameters.slab_rows, problem.rows - first_row);

    Sum sums[kVectorElements] = {};
    const Position first{0, first_row + thread / kThreadColumns,
                         block_column + thread % kThreadColumns * kVectorElements};
    epilogue::with_activation<Math>(problem.activation, [&](auto functor) {
#pragma unroll 1
      for (Position at = first; at.row < end_row; at.row += kThreadRows * kRowsInFlight) {
        differentiate(functor, problem, at, end_row, sums);
      }
    });
    if (!problem.bias_gradient) return;

    auto* table = reinterpret_cast<Sum*>(shared);  // kThreadRows x kColumns
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) table[thread * kVectorElements + i] = sums[i];
    __syncthreads();
    const int column = block_column + thread;
    if (thread >= kColumns || column >= problem.columns) return;
    Sum total = 0;
    for (int row = 0; row < kThreadRows; ++row) total += table[row * kColumns + thread];
    if (parameters.slab_sums != nullptr) {
      parameters.slab_sums[std::int64_t{slab} * problem.columns + column] = total;
    } else {
      assign(*problem.bias_gradient.at<Element>({0, 0, column}), total);
    }
  }

 private:
  // A thread's next kRowsInFlight rows: all their loads come before the first store, which they could not pass.
  template <class Functor>
  static WARPGEMM_DEVICE void differentiate(Functor functor, const EpilogueGradient& problem, Position first,
                                            int end_row, Sum (&sums)[kVectorElements]) {
    Vector<Incoming> incoming[kRowsInFlight];
    Vector<Element> saved[kRowsInFlight] = {};
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const Position at = first.moved(row * kThreadRows, 0);
      if (at.row >= end_row) break;
      incoming[row] = Vector<Incoming>::load(problem.incoming, at, problem.columns);
      if constexpr (!std::is_same_v<Functor, epilogue::Identity<Math>>) {
        saved[row] = Vector<Element>::load(problem.preactivation, at, problem.columns);
      }
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      const Position at = first.moved(row * kThreadRows, 0);
      if (at.row >= end_row) break;
      Vector<Element> gradient;
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        const Sum value = functor.backward(widen(saved[row].elements[i]), widen(incoming[row].elements[i]));
        sums[i] += value;
        assign(gradient.elements[i], value);
      }
      if (problem.gradient) gradient.store(problem.gradient, at, problem.columns);
    }
  }
};

}  // namespace warpgemm::kernel
