// The passes around the loss's products. None of them touches the logits.
#pragma once

#include <cmath>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/operands.h"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/loss_arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// The base of a kernel whose warps each take one item.
struct WarpForEach {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kMinBlocks = 2, kSharedBytes = 0;
  static constexpr int kWarpColumns = kWarpSize * kVectorElements;

  static Grid grid_for(std::int64_t items) { return {static_cast<int>(ceil_div<std::int64_t>(items, kWarps))}; }
  static WARPGEMM_DEVICE std::int64_t item() { return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize; }
  static WARPGEMM_DEVICE int first_column() { return arch::lane_id() * kVectorElements; }
};

template <class Element>
struct GatherTokensKernel : WarpForEach {
  using Params = GatherTokens;

  static Grid grid(const Params& args) { return grid_for(args.tokens.count); }

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    arch::pdl_wait();
    const SortedTokens& tokens = args.tokens;
    if (item() >= tokens.count) return;
    const auto token = static_cast<int>(item()), row = static_cast<int>(tokens.rows[token]);
    const int target = tokens.targets[token];
    const bool is_ignored = target == SortedTokens::kIgnored;
    const bool multiplies = args.statistics != nullptr && target < tokens.words;

    float y = 0;
#pragma unroll 1
    for (int column = first_column(); column < tokens.width; column += kWarpColumns) {
      const auto x = Vector<Element>::load(args.x, {0, row, column}, is_ignored ? 0 : tokens.width);
      if (multiplies) {
        const auto weight = Vector<Element>::load(args.weight, {0, target, column}, tokens.width);
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) y = fmaf(widen(x.elements[i]), widen(weight.elements[i]), y);
      }
      x.store(args.gathered, {0, token, column}, tokens.width);
    }
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) y += __shfl_xor_sync(~0U, y, distance);
    if (args.statistics == nullptr || arch::lane_id() != 0) return;

    if (multiplies && args.bias) y += widen(*args.bias.at<Element>({0, 0, target}));
    const float logit = args.function.is_capped() ? args.function.capped(y) : args.function.scaled(y);
    args.statistics[token] = {.target_logit = multiplies || is_ignored ? logit : NAN};
  }
};

// A lane takes a token, and the block's warps divide its runs: the partial results for each kReducedColumns logits.
struct CombineRunsKernel {
  using Params = CombineRuns;
  using Softmax = epilogue::OnlineSoftmax;

  struct Part {
    Softmax::Partial softmax;
    float sum;
  };

  static constexpr int kWarps = 32, kThreads = kWarps * kWarpSize, kMinBlocks = 1;
  static constexpr int kSharedBytes = kThreads * sizeof(Part);

  static Grid grid(const Params& args) { return {ceil_div(args.tokens.count, kWarpSize)}; }

  static WARPGEMM_DEVICE void run(const Params& args, char* shared) {
    arch::pdl_wait();
    const SortedTokens& tokens = args.tokens;
    const int token = static_cast<int>(blockIdx.x) * kWarpSize + arch::lane_id(), warp = arch::warp_id();
    const bool has_runs = token < tokens.count && tokens.targets[token] != SortedTokens::kIgnored;
    const int runs = has_runs ? ceil_div(tokens.words, epilogue::kReducedColumns) : 0;

    Part own{Softmax::Partial(Softmax::kIdentity), 0};
#pragma unroll 8
    for (int run = warp; run < runs; run += kWarps) {
      const std::int64_t at = std::int64_t{run} * tokens.count + token;
      own = {Softmax()(own.softmax, Softmax::Partial(args.summaries[at])),
             args.sums != nullptr ? own.sum + args.sums[at] : 0};
    }
    auto* parts = reinterpret_cast<Part*>(shared) + threadIdx.x;
    *parts = own;
    __syncthreads();
    if (warp > 0 || !has_runs) return;

    for (int i = kWarpSize; i < kThreads; i += kWarpSize)
      own = {Softmax()(own.softmax, parts[i].softmax), own.sum + parts[i].sum};
    const auto [log_sum, mean] = own.softmax.result();
    args.statistics[token] = {args.statistics[token].target_logit, log_sum, log_sum - mean, own.sum};
  }
};

template <class Element>
struct ScatterInputGradientKernel : WarpForEach {
  using Params = ScatterInputGradient;

  static Grid grid(const Params& args) { return grid_for(args.tokens.count); }

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    arch::pdl_wait();
    const SortedTokens& tokens = args.tokens;
    if (item() >= tokens.count || tokens.rows[item()] >= tokens.x_rows) return;
    const auto token = static_cast<int>(item()), row = static_cast<int>(tokens.rows[token]);
    const int target = tokens.targets[token];
    const TokenFactors factors = args.factors != nullptr ? args.factors[token] : TokenFactors{.of_exponentials = 1};

    for (int column = first_column(); column < tokens.width; column += kWarpColumns) {
      float totals[kVectorElements] = {};
      const auto add = [&]<class Stored>(Stored, const Matrix& matrix, int its_row, float factor) {
        const auto vector = Vector<Stored>::load(matrix, {0, its_row, column}, tokens.width);
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) totals[i] = fmaf(factor, widen(vector.elements[i]), totals[i]);
      };
      if (target != SortedTokens::kIgnored) {
        add(float(), args.products, token, factors.of_exponentials);
        if (args.factors != nullptr && target < tokens.words) add(Element(), args.weight, target, factors.of_target);
        if (args.weight_sums) add(float(), args.weight_sums, 0, factors.of_all);
      }
      Vector<Element>::rounded(totals).store(args.grad_x, {0, row, column}, tokens.width);
    }
  }
};

// Tokens with one target are adjacent. The first one's warps, one for each kWarpColumns, add them all.
template <class Element>
struct AddTargetRowsKernel : WarpForEach {
  using Params = AddTargetRows;
  static constexpr int kRowsInFlight = 8;  // a frequent word is the target of hundreds of tokens

  static WARPGEMM_HOST_DEVICE int slices(const Params& args) {
    return args.grad_weight ? ceil_div(args.tokens.width, kWarpColumns) : 1;
  }
  static Grid grid(const Params& args) { return grid_for(std::int64_t{args.tokens.count} * slices(args)); }

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    arch::pdl_wait();
    const SortedTokens& tokens = args.tokens;
    if (item() / slices(args) >= tokens.count) return;
    const auto first = static_cast<int>(item() / slices(args));
    const int column = static_cast<int>(item() % slices(args)) * kWarpColumns + first_column();
    const int target = tokens.targets[first], width = args.grad_weight ? tokens.width : 0;
    if (target >= tokens.words || (first > 0 && tokens.targets[first - 1] == target)) return;

    const auto others = Vector<Element>::load(args.grad_weight, {0, target, column}, width);
    float totals[kVectorElements] = {}, of_bias = 0;
    for (int next = first, found = kRowsInFlight; found == kRowsInFlight; next += found) {
      // Each of the first lanes looks one token up.
      const int own = next + arch::lane_id();
      const bool is_same = arch::lane_id() < kRowsInFlight && own < tokens.count && tokens.targets[own] == target;
      const int own_row = is_same ? static_cast<int>(tokens.rows[own]) : 0;
      const float own_factor = is_same ? args.factors[own].of_target : 0;
      found = __popc(__ballot_sync(~0U, is_same));

      Vector<Element> x[kRowsInFlight] = {};
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j) {
        const int row = __shfl_sync(~0U, own_row, j);
        if (j < found) x[j] = Vector<Element>::load(args.x, {0, row, column}, width);
      }
#pragma unroll
      for (int j = 0; j < kRowsInFlight; ++j) {
        const float factor = __shfl_sync(~0U, own_factor, j);
        of_bias += factor;
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) totals[i] = fmaf(factor, widen(x[j].elements[i]), totals[i]);
      }
    }

    if (args.grad_bias && column == 0) *args.grad_bias.at<float>({0, 0, target}) += of_bias;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) totals[i] += widen(others.elements[i]);
    Vector<Element>::rounded(totals).store(args.grad_weight, {0, target, column}, width);
  }
};

template <class Element>
struct ScaleInPlaceKernel : WarpForEach {
  using Params = ScaleInPlace;

  static Grid grid(const Params& args) { return grid_for(args.extent.rows); }

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    arch::pdl_wait();
    const float factor = *args.factor;
    if (factor == 1 || item() >= args.extent.rows) return;
    const int row = static_cast<int>(item()), columns = args.extent.columns;
#pragma unroll 1
    for (int column = first_column(); column < columns; column += kWarpColumns) {
      const auto vector = Vector<Element>::load(args.values, {0, row, column}, columns);
      float scaled[kVectorElements];
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) scaled[i] = factor * widen(vector.elements[i]);
      Vector<Element>::rounded(scaled).store(args.values, {0, row, column}, columns);
    }
  }
};

}  // namespace warpgemm::pass
