// The passes around the experts' products. Neither uses atomics, so every run gives the same bits.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/routing_arguments.h"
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

// A block for each row of the output. With one term, it is a gather.
template <class Element>
struct SumRowsKernel {
  using Params = SumRows;
  static constexpr int kThreads = 128, kMinBlocks = 1, kSharedBytes = 0;

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    constexpr int kInFlight = 4;
    const int row = static_cast<int>(blockIdx.x);
    const int* const sources = args.sources + std::int64_t{row} * args.terms;
    arch::pdl_wait();
    for (int column = threadIdx.x * kVectorElements; column < args.columns; column += kThreads * kVectorElements) {
      float sums[kVectorElements] = {};
#pragma unroll 1
      for (int first = 0; first < args.terms; first += kInFlight) {
        Vector<Element> values[kInFlight] = {};
        float factors[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int source = first + i < args.terms ? sources[first + i] : -1;
          if (source < 0) continue;  // whose factor may be NaN
          values[i] = Vector<Element>::load(args.input, {0, source, column}, args.columns);
          factors[i] = factor(args.factors, {0, row, first + i});
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
          for (int j = 0; j < kVectorElements; ++j) sums[j] = fmaf(factors[i], widen(values[i].elements[j]), sums[j]);
        }
      }
      Vector<Element>::rounded(sums).store(args.output, {0, row, column}, args.columns);
    }
  }

 private:
  static WARPGEMM_DEVICE float factor(const Matrix& factors, Position at) {
    if (!factors) return 1;
    return factors.type == DataType::Float32 ? *factors.at<float>(at) : widen(*factors.at<Element>(at));
  }
};

}  // namespace warpgemm::pass
