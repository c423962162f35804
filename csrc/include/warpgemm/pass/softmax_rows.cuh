// The softmax over logits that are in memory: epilogue::Logits, for a product that is not ours.
//
// A block takes one token. It reads the row for its statistics, and then again to store the exponentials. The second
// reading runs backwards, so that it begins with what L2 still holds.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/arch/extrema.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/loss_arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

template <class Element>
class SoftmaxRowsKernel {
  using Softmax = epilogue::OnlineSoftmax;
  using Logits = float[kVectorElements];

  struct Part {
    Softmax::Partial softmax{Softmax::kIdentity};
    float sum = 0;
  };

 public:
  using Params = SoftmaxRows;
  static constexpr int kWarps = kWarpSize, kThreads = kWarps * kWarpSize, kMinBlocks = 1;
  static constexpr int kSharedBytes = kWarps * sizeof(Part);

  static Grid grid(const Params& args) { return {args.tokens.count}; }

  static WARPGEMM_DEVICE void run(const Params& args, char* shared) {
    arch::pdl_wait();
    const auto token = static_cast<int>(blockIdx.x);
    Element* const row = args.logits.row_start<Element>(token);
    const int target = args.tokens.targets[token], words = args.tokens.words;
    if (target == SortedTokens::kIgnored) {
      for (int column = first_column(); args.stores_exponentials && column < words; column += kBlockColumns)
        Vector<Element>{}.store_whole(row + column);
      return;
    }

    Part own;
    each_vector</*Backwards=*/false>(args, row, [&](Logits& logits, int column) {
      if (args.wants_sum) own.sum += sum_of(logits, words - column);
      mask(logits, target - column, words - column);
      own.softmax = Softmax()(own.softmax, softmax_of(logits));
    });
    own = total_of_block(own, reinterpret_cast<Part*>(shared));
    const epilogue::SoftmaxSummary summary = own.softmax.result();
    if (threadIdx.x == 0) {
      Statistics& statistics = args.statistics[token];
      statistics = {statistics.target_logit, summary.log_sum, summary.log_sum - summary.mean, own.sum};
    }
    if (!args.stores_exponentials) return;

    each_vector</*Backwards=*/true>(args, row, [&](Logits& logits, int column) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        const float logit = arch::maximum(logits[i], epilogue::kMaskedLogit);
        logits[i] = column + i == target ? 0 : epilogue::fast_exp(logit - summary.log_sum) * args.function.slope(logit);
      }
      Vector<Element>::rounded(logits).store_whole(row + column);
    });
  }

 private:
  static constexpr int kBlockColumns = kThreads * kVectorElements, kInFlight = 4;

  static WARPGEMM_DEVICE int first_column() { return static_cast<int>(threadIdx.x) * kVectorElements; }

  // Calls `use(logits, their first column)` with each of this thread's vectors of the row.
  template <bool Backwards>
  static WARPGEMM_DEVICE void each_vector(const Params& args, const Element* row, auto use) {
    const int words = args.tokens.words, steps = ceil_div(words, kInFlight * kBlockColumns);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const std::int64_t first = std::int64_t{Backwards ? steps - 1 - step : step} * kInFlight * kBlockColumns;
      const auto column = [&](int v) { return first + first_column() + v * kBlockColumns; };
      Vector<Element> vectors[kInFlight];
#pragma unroll
      for (int v = 0; v < kInFlight; ++v) vectors[v] = Vector<Element>::load_if(column(v) < words, row + column(v));
#pragma unroll
      for (int v = kInFlight; v < 2 * kInFlight; ++v) {  // the next step's keep memory busy during the arithmetic
        if (!Backwards && column(v) < words) arch::prefetch_to_l2(row + column(v));
      }
#pragma unroll
      for (int v = 0; v < kInFlight; ++v) {
        if (column(v) >= words) break;
        Logits logits;
        vectors[v].widen_to(logits);
        if (args.function.is_capped()) {
          for (float& logit : logits) logit = args.function.capped(logit);
        } else if (!args.function.is_identity()) {
          for (float& logit : logits) logit = args.function.scaled(logit);
        }
        use(logits, static_cast<int>(column(v)));
      }
    }
  }

  // Of the first `count`.
  static WARPGEMM_DEVICE float sum_of(const Logits& logits, int count) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) sum += i < count ? logits[i] : 0;
    return sum;
  }

  // Masks the logit at `target`, those from `count` on, and those of minus infinity.
  static WARPGEMM_DEVICE void mask(Logits& logits, int target, int count) {
    for (float& logit : logits) logit = arch::maximum(logit, epilogue::kMaskedLogit);
    if (count >= kVectorElements && (target < 0 || target >= kVectorElements)) return;  // as nearly every vector does
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) logits[i] = i < count && i != target ? logits[i] : epilogue::kMaskedLogit;
  }

  static WARPGEMM_DEVICE Softmax::Partial softmax_of(const Logits& logits) {
    Softmax::Partial partial(logits[0], 0, 0);
    for (const float logit : logits) partial.maximum = fmaxf(partial.maximum, logit);
    for (const float logit : logits) {
      const float weight = epilogue::fast_exp(logit - partial.maximum);
      partial.of_weights += weight;
      partial.of_weighted_logits = fmaf(weight, logit, partial.of_weighted_logits);
    }
    return partial;
  }

  // Every lane gets the first lane's bits.
  static WARPGEMM_DEVICE Part total_of_warp(Part own) {
    const auto from_lane = [&](int lane) {
      const auto moved = [&](float value) { return __shfl_sync(~0U, value, lane); };
      const auto& [maximum, of_weights, of_weighted_logits] = own.softmax;
      return Part{{moved(maximum), moved(of_weights), moved(of_weighted_logits)}, moved(own.sum)};
    };
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const Part other = from_lane(arch::lane_id() ^ distance);
      own = {Softmax()(own.softmax, other.softmax), own.sum + other.sum};
    }
    return from_lane(0);
  }

  static WARPGEMM_DEVICE Part total_of_block(Part own, Part* of_warps) {
    const int warp = arch::warp_id();
    own = total_of_warp(own);
    if (arch::lane_id() == 0) of_warps[warp] = own;
    __syncthreads();
    return total_of_warp(of_warps[arch::lane_id()]);
  }
};

}  // namespace warpgemm::pass
