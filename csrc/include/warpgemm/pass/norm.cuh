// RMSNorm and LayerNorm with the residual, forward and backward. Each reads its inputs once and keeps them in
// registers. The order of a row's sums depends only on its width, so a row gets the same bits in any batch.
#pragma once

#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/eight_bits.cuh"
#include "warpgemm/pass/norm_arguments.h"
#include "warpgemm/pass/row_group.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// A thread's share of a row: vectors at a stride of the group's size. Those outside the matrix are zeros.
template <int Vectors>
struct RowShare {
  int row, first_column, column_step, columns;  // `columns` is zero if the thread has no row

  WARPGEMM_DEVICE int column(int vector) const { return first_column + vector * column_step; }
  WARPGEMM_DEVICE bool has(int vector) const { return column(vector) < columns; }

  template <class Element>
  WARPGEMM_DEVICE void load(Vector<Element> (&to)[Vectors], const Matrix& from) const {
#pragma unroll
    for (int v = 0; v < Vectors; ++v)
      to[v] = Vector<Element>::load_if(from && has(v), from.row_start<Element>(row) + column(v));
  }

  // Prefetches the same share of the row that is `rows` further down.
  template <class Element>
  WARPGEMM_DEVICE void prefetch(const Matrix& from, int rows) const {
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      if (from && has(v)) arch::prefetch_to_l2(from.row_start<Element>(row + rows) + column(v));
    }
  }

  template <class Element>
  WARPGEMM_DEVICE void store(const Vector<Element>& vector, const Matrix& to, int v) const {
    if (has(v)) vector.store_whole(to.row_start<Element>(row) + column(v));
  }
};

template <int Vectors, int Threads>
WARPGEMM_DEVICE RowShare<Vectors> share_of(const RowGroup<Threads>& group, int first_row, const NormFormula& formula) {
  const int row = first_row + group.index();
  return {row, group.thread() * kVectorElements, group.size() * kVectorElements,
          group.is_whole() && row < formula.rows ? formula.columns : 0};
}

template <class Input, class Weight, class Output, bool Quantizes = false>
struct NormKernel {
  static constexpr int kThreads = 256, kMinBlocks = sizeof(Weight) + sizeof(Output) == 4 && !Quantizes ? 3 : 2,
                       kVectors = 4;
  static constexpr int kSharedBytes = RowGroup<kThreads>::kSharedBytes;
  static_assert(kThreads * kVectors * kVectorElements == NormFormula::kMostColumns);

  struct Params {
    Norm args;
    int group_size;
  };

  static cudaError_t launch(const Norm& args, const kernel::Queue& queue) {
    const int size = row_group_size(ceil_div(args.formula.columns, kVectors * kVectorElements));
    return kernel::launch<NormKernel>({args, size}, {.blocks = ceil_div(args.formula.rows, kThreads / size)}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
    const Norm& args = params.args;
    const NormFormula& formula = args.formula;
    RowGroup<kThreads> group(params.group_size, shared);
    const auto share = share_of<kVectors>(group, static_cast<int>(blockIdx.x) * group.count(), formula);
    arch::pdl_release();
    if (const int column = threadIdx.x * kVectors * kVectorElements;
        blockIdx.x == 0 && formula.weight && column < formula.columns)
      arch::prefetch_to_l2(formula.weight.row_start<Weight>(0) + column);
    arch::pdl_wait();

    Vector<Input> x[kVectors];
    Vector<Weight> weight[kVectors];
    share.load(x, args.x);
    if (args.residual) add_residual(x, args, share);
    share.load(weight, formula.weight);

    float values[kVectors][kVectorElements];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) x[v].widen_to(values[v]);
    if (formula.is_centered) center(values, group, share, formula.columns);
    float squares = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (const float value : values[v]) squares += value * value;
    }
    const float scale = rsqrtf(group.sum(squares, 0).x / formula.columns + formula.eps);

    const float offset = formula.weight ? formula.weight_offset : 1;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        values[v][i] = values[v][i] * scale * (offset + widen(weight[v].elements[i]));
    }
    if (args.bias) {
      Vector<Weight> bias[kVectors];
      share.load(bias, args.bias);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) values[v][i] += widen(bias[v].elements[i]);
      }
    }
    Vector<Output> y[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) share.store(y[v] = Vector<Output>::rounded(values[v]), args.y, v);
    if constexpr (Quantizes) quantize(y, args.quantized, group, share);
  }

 private:
  static WARPGEMM_DEVICE void quantize(const Vector<Output> (&y)[kVectors], const EightBits& to,
                                       RowGroup<kThreads>& group, const RowShare<kVectors>& share) {
    static_assert(Norm::kFewestColumnsInBlocks == kVectors * packed::kScaledBlock, "so that a group has kBlockLanes");
    unsigned of_vectors[kVectors], of_row = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) of_row = max(of_row, of_vectors[v] = share.has(v) ? largest_magnitude(y[v]) : 0);
    if (!to.in_blocks)
      of_row = group.over_warps(largest_over_lanes(of_row, group.size()), [](auto a, auto b) { return max(a, b); });
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Quantizer quantizer(to, to.in_blocks ? largest_over_lanes(of_vectors[v], kBlockLanes) : of_row);
      if (share.has(v)) quantizer.store(y[v], {0, share.row, share.column(v)}, share.columns);
    }
  }

  static WARPGEMM_DEVICE void add_residual(Vector<Input> (&x)[kVectors], const Norm& args,
                                           const RowShare<kVectors>& share) {
    Vector<Input> residual[kVectors];
    share.load(residual, args.residual);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float sums[kVectorElements];
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) sums[i] = widen(x[v].elements[i]) + widen(residual[v].elements[i]);
      x[v] = Vector<Input>::rounded(sums);
      share.store(x[v], args.sum, v);
    }
  }

  // Subtracting the mean before squaring keeps the variance exact when the mean is large.
  static WARPGEMM_DEVICE void center(float (&values)[kVectors][kVectorElements], RowGroup<kThreads>& group,
                                     const RowShare<kVectors>& share, int columns) {
    float sum = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (const float value : values[v]) sum += value;
    }
    const float mean = group.sum(sum, 0).x / columns;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (float& value : values[v]) value -= share.has(v) ? mean : 0;
    }
  }
};

// With g = grad_y * (weight_offset + weight):    grad_x = (g - mean(g) - n * mean(g * n)) / sqrt(variance + eps)
//
// The statistics are computed again, which costs no memory traffic. A block stays on its SM, and each thread sums the
// parameters' gradients of its own columns in registers.
template <class Input, class Output>
struct NormBackwardKernel {
  static constexpr int kThreads = 512, kMinBlocks = 1, kVectors = 2;
  static constexpr int kTableBytes = NormFormula::kMostColumns * sizeof(float);
  static constexpr int kSharedBytes = kTableBytes + RowGroup<kThreads>::kSharedBytes;
  static_assert(kThreads * kVectors * kVectorElements == NormFormula::kMostColumns);

  struct Params {
    NormBackward args;
    int group_size;
  };

  static cudaError_t launch(const NormBackward& args, const kernel::Queue& queue) {
    const int size = row_group_size(ceil_div(args.formula.columns, kVectors * kVectorElements));
    return kernel::launch<NormBackwardKernel>({args, size}, {.blocks = args.blocks}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* shared) {
    const NormBackward& args = params.args;
    const NormFormula& formula = args.formula;
    RowGroup<kThreads> group(params.group_size, shared + kTableBytes);
    auto* table = reinterpret_cast<float*>(shared);  // the factors, and at the end the groups' sums
    arch::pdl_wait();
    for (int column = threadIdx.x * kVectorElements; column < group.size() * kVectors * kVectorElements;
         column += kThreads * kVectorElements) {
      float factors[kVectorElements];
      load_as_floats<Input>(factors, formula.weight && column < formula.columns, formula.weight, column);
#pragma unroll
      for (float& factor : factors) factor += formula.weight ? formula.weight_offset : 1;
      Vector<float>::rounded(factors).store_whole(table + column);
    }
    __syncthreads();

    Sums of_weight = {}, of_bias = {};
    const int step = static_cast<int>(gridDim.x) * group.count();
#pragma unroll 1
    for (std::int64_t row = blockIdx.x * group.count(); row < formula.rows; row += step)
      differentiate(args, group, share_of<kVectors>(group, static_cast<int>(row), formula), table, of_weight, of_bias);

    if (!args.partial_gradients) return;
    float* partial = args.partial_gradients.row_start<float>(blockIdx.x);
    add_up_groups(of_weight, group, table, partial, formula.columns);
    if (args.sums_bias) add_up_groups(of_bias, group, table, partial + formula.columns, formula.columns);
  }

 private:
  using Sums = float[kVectors][kVectorElements];

  static WARPGEMM_DEVICE void differentiate(const NormBackward& args, RowGroup<kThreads>& group,
                                            const RowShare<kVectors>& share, const float* table, Sums& of_weight,
                                            Sums& of_bias) {
    const NormFormula& formula = args.formula;
    Vector<Input> stored_x[kVectors], grad_sum[kVectors];
    Vector<Output> grad_y[kVectors];
    share.load(stored_x, args.x);
    share.load(grad_y, args.grad_y);
    share.load(grad_sum, args.grad_sum);
    // No registers are left to load the next row, so it is prefetched into L2 to keep memory busy.
    if (const int step = static_cast<int>(gridDim.x) * group.count(); step < formula.rows - share.row) {
      share.template prefetch<Input>(args.x, step);
      share.template prefetch<Output>(args.grad_y, step);
      share.template prefetch<Input>(args.grad_sum, step);
    }

    float x[kVectors][kVectorElements], g[kVectors][kVectorElements], sum_x = 0, sum_g = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto factors = Vector<float>::load_if(true, table + share.column(v));
      stored_x[v].widen_to(x[v]);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        g[v][i] = widen(grad_y[v].elements[i]) * factors.elements[i];
        sum_x += x[v][i];
        sum_g += g[v][i];
      }
    }
    const float per_column = 1.0F / formula.columns;
    float2 means{};  // of x and of g
    if (formula.is_centered) {
      means = group.sum(sum_x, sum_g);
      means = {means.x / formula.columns, means.y * per_column};
    }

    float squares = 0, products = 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        x[v][i] -= share.has(v) ? means.x : 0;
        squares += x[v][i] * x[v][i];
        products += g[v][i] * x[v][i];
      }
    }
    const float2 totals = group.sum(squares, products);
    // A thread without a row must add nothing, even if eps is zero.
    const float scale = share.columns > 0 ? rsqrtf(totals.x * per_column + formula.eps) : 0;
    const float projection = totals.y * per_column * scale;

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        const float n = x[v][i] * scale, incoming = widen(grad_y[v].elements[i]);
        of_weight[v][i] += incoming * n;
        of_bias[v][i] += incoming;
        g[v][i] = (g[v][i] - means.y - n * projection) * scale + widen(grad_sum[v].elements[i]);
      }
      share.store(Vector<Input>::rounded(g[v]), args.grad_x, v);
    }
  }

  static WARPGEMM_DEVICE void add_up_groups(const Sums& sums, const RowGroup<kThreads>& group, float* table, float* to,
                                            int columns) {
    const int pitch = group.size() * kVectors * kVectorElements;
    __syncthreads();
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = (v * group.size() + group.thread()) * kVectorElements;
      if (group.is_whole()) Vector<float>::rounded(sums[v]).store_whole(table + group.index() * pitch + column);
    }
    __syncthreads();
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      float total = 0;
      for (int index = 0; index < group.count(); ++index) total += table[index * pitch + column];
      to[column] = total;
    }
  }
};

}  // namespace warpgemm::pass
