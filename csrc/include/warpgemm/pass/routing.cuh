// The passes around the experts' products. None uses atomics, so every run gives the same bits.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/pass/routing_arguments.h"
#include "warpgemm/pass/strided_grid.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// A counting sort in one launch. Each expert has a block, and one more takes the pairs that have no expert. A block
// reads every index twice: to count the pairs that come before its own, and then to place those. So no block waits for
// another.
struct SortPairsKernel {
  using Params = SortPairs;
  static constexpr int kThreads = 1024, kMinBlocks = 1, kWarps = kThreads / kWarpSize;
  static constexpr int kSharedBytes = kWarps * sizeof(int2);

  static WARPGEMM_DEVICE void run(const Params& args, char* shared) {
    const int expert = static_cast<int>(blockIdx.x), warp = arch::warp_id(), lane = arch::lane_id();
    const bool is_expert = expert < args.experts;
    auto* counts = reinterpret_cast<int2*>(shared);  // of each warp: the pairs of earlier experts, and of this one
    arch::pdl_wait();

    int2 own{};
    each_pair(args, warp, [&](unsigned /*pair*/, int key) {
      own.x += __popc(__ballot_sync(~0U, key < expert));
      own.y += __popc(__ballot_sync(~0U, key == expert));
    });
    if (lane == 0) counts[warp] = own;
    __syncthreads();

    int row = 0;  // of the warp's next pair
    for (int other = 0; other < kWarps; ++other) row += counts[other].x + (other < warp ? counts[other].y : 0);
    if (is_expert && threadIdx.x == kThreads - 1) args.ends[expert] = row + own.y;
    if (own.y == 0) return;
    each_pair(args, warp, [&](unsigned pair, int key) {
      const unsigned matches = __ballot_sync(~0U, key == expert);
      if (key == expert) {
        const int place = row + __popc(matches & ((1U << lane) - 1));
        args.rows[pair] = is_expert ? place : Params::kNone;
        args.tokens[place] = is_expert ? static_cast<int>(pair / args.slots) : Params::kNone;
      }
      row += __popc(matches);
    });
  }

 private:
  // The whole warp calls `use(pair, its key)` for its consecutive share of the pairs. Past their end, no block's key is
  // given.
  static WARPGEMM_DEVICE void each_pair(const Params& args, int warp, auto use) {
    constexpr unsigned kInFlight = 8;
    const unsigned share = ceil_div<unsigned>(args.pairs, kThreads) * kWarpSize;
    const unsigned end = min((warp + 1) * share, static_cast<unsigned>(args.pairs));
#pragma unroll 1
    for (unsigned first = warp * share; first < end; first += kInFlight * kWarpSize) {
      int keys[kInFlight];
#pragma unroll
      for (unsigned i = 0; i < kInFlight; ++i) {
        const unsigned pair = first + i * kWarpSize + arch::lane_id();
        const std::int64_t index = pair < end ? args.index[pair] : 0;
        keys[i] = pair >= end ? args.experts + 1
                              : (index >= 0 && index < args.experts ? static_cast<int>(index) : args.experts);
      }
#pragma unroll
      for (unsigned i = 0; i < kInFlight; ++i) use(first + i * kWarpSize + arch::lane_id(), keys[i]);
    }
  }
};

// In these two kernels a thread has one vector of a token's row.
struct TokenVectors : StridedGrid {
  static constexpr int kMinBlocks = 3;

  static Grid grid(const TokensAndPairs& args) {
    return grid_for(std::int64_t{args.tokens} * ceil_div(args.columns, kVectorElements));
  }

  static WARPGEMM_DEVICE Position own_vector(const TokensAndPairs& args) {
    const int of_row = ceil_div(args.columns, kVectorElements);
    return {0, static_cast<int>(first_item() / of_row), static_cast<int>(first_item() % of_row) * kVectorElements};
  }
};

// A gather would wait for a load before each store. This way round, one load serves all the slots.
struct CopyToPairsKernel : TokenVectors {
  using Params = CopyToPairs;

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    const Position at = own_vector(args);
    arch::pdl_wait();
    if (at.row >= args.tokens) return;
    const auto values = Vector<std::uint16_t>::load(args.of_tokens, at, args.columns);
#pragma unroll 4
    for (int slot = 0; slot < args.slots; ++slot) {
      const int row = args.rows[at.row * args.slots + slot];
      if (row >= 0) values.store(args.of_pairs, {0, row, at.column}, args.columns);
    }
  }
};

// It takes `InFlight` slots at a time. More than one need pairs' rows of whole vectors, whose loads have no branch.
template <class Element, int InFlight>
struct SumOverPairsKernel : TokenVectors {
  using Params = SumOverPairs;
  static constexpr int kMinBlocks = InFlight == 2 ? 6 : 3;

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    const Position at = own_vector(args);
    arch::pdl_wait();
    if (at.row >= args.tokens) return;
    float sums[kVectorElements] = {};
#pragma unroll 1
    for (int first = 0; first < args.slots; first += InFlight) {
      int rows[InFlight];
      Values values[InFlight];
      float factors[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i)
        rows[i] = first + i < args.slots ? args.rows[at.row * args.slots + first + i] : SortPairs::kNone;
#pragma unroll
      for (int i = 0; i < InFlight; ++i) values[i] = load(args, rows[i], at.column);
#pragma unroll
      for (int i = 0; i < InFlight; ++i)  // without an expert, the factor may be NaN
        factors[i] = rows[i] < 0 ? 0 : factor(args.factors, {0, at.row, first + i});
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
#pragma unroll
        for (int j = 0; j < kVectorElements; ++j) sums[j] = fmaf(factors[i], widen(values[i].elements[j]), sums[j]);
      }
    }
    Values::rounded(sums).store(args.of_tokens, at, args.columns);
  }

 private:
  using Values = Vector<Element>;

  static WARPGEMM_DEVICE Values load(const Params& args, int row, int column) {
    if constexpr (InFlight > 1) return Values::load_if(row >= 0, args.of_pairs.row_start<Element>(row) + column);
    return row >= 0 ? Values::load(args.of_pairs, {0, row, column}, args.columns) : Values{};
  }

  static WARPGEMM_DEVICE float factor(const Matrix& factors, Position at) {
    if (!factors) return 1;
    return factors.type == DataType::Float32 ? *factors.at<float>(at) : widen(*factors.at<Element>(at));
  }
};

}  // namespace warpgemm::pass
