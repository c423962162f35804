// A loader for fp8 operands that have a scale for each 128 k: for each row of A, and for each 128 rows of B.
//
// The operands come by TMA. A second producer warp copies their scales with cp.async, a word at a time, since the first
// row of an expert's tile has no alignment.
#pragma once

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/mainloop/tma_loader.cuh"

namespace warpgemm::mainloop {

template <class LayoutA, class LayoutB, int Repeats, class Cluster>
class BlockScaledStageLoader : public DenseStageLoader<LayoutA, LayoutB, Repeats, Cluster, /*Weights=*/1> {
  using Operands = typename BlockScaledStageLoader::DenseStageLoader;
  static_assert(LayoutA::kTileK == packed::kScaledBlock && packed::kScaledBlock % LayoutB::kRows == 0);

 public:
  using Scales = BlockScalesLayout<LayoutA::kRows, Repeats, Operands::kBytes>;
  static constexpr int kBytes = Operands::kBytes + Scales::kBytes;
  static constexpr bool kTakesTerms = false, kTakesStack = false;

  cudaError_t encode(const Problem& problem, bool evicts_b_first) {
    if (problem.a2 || (problem.m > 1 && problem.a_scales.row_stride != 1)) return cudaErrorInvalidValue;
    of_a_ = problem.a_scales;
    of_b_ = problem.metadata;
    m_ = problem.m;
    n_ = problem.n;
    k_blocks_ = ceil_div(problem.k, packed::kScaledBlock);
    return Operands::encode(problem, evicts_b_first);
  }

  // A lane's scales at the first k, and how many rows are left from its own on.
  struct Sources {
    const float *of_a, *of_b;
    int rows_of_a, rows_of_b;
  };

  WARPGEMM_DEVICE Sources sources_of(OperandOrigins tile) const {
    const int row = tile.a.row + arch::lane_id();
    return {.of_a = of_a_.at<float>({tile.a.batch, 0, 0}) + row,
            .of_b = of_b_.at<float>({tile.metadata, tile.b.row / packed::kScaledBlock, 0}),
            .rows_of_a = m_ - row,
            .rows_of_b = n_ - tile.b.row};
  }

  // By the whole warp. Past an edge, the scales are zeros.
  WARPGEMM_DEVICE void copy(arch::SharedAddress stage, int k_tile, const Sources& sources) const {
    const int lane = arch::lane_id();
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat) {
      const int block = k_tile * Repeats + repeat, bytes = block < k_blocks_ ? kWordBytes : 0;
      const float* const of_a = sources.of_a + block * of_a_.column_stride;
#pragma unroll
      for (int first = 0; first < LayoutA::kRows; first += kWarpSize) {
        if (first + kWarpSize <= LayoutA::kRows || first + lane < LayoutA::kRows)
          arch::copy_word_async(stage + Scales::of_a(first + lane, repeat), of_a + first,
                                first < sources.rows_of_a ? bytes : 0);
      }
      if (lane == 0) {
        arch::copy_word_async(stage + Scales::of_b(repeat), sources.of_b + block * of_b_.column_stride,
                              sources.rows_of_b > 0 ? bytes : 0);
      }
    }
  }

 private:
  Matrix of_a_, of_b_;
  int m_, n_, k_blocks_;
};

}  // namespace warpgemm::mainloop
