// A loader for the Hopper loop whose rows of A are scattered, as an expert's tokens are. TMA cannot gather, so four
// producer warps copy them with cp.async, into the layout that TMA would have made. B still comes by TMA.
#pragma once

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/mainloop/tma_loader.cuh"

namespace warpgemm::mainloop {

template <class LayoutA, class LayoutB, int Repeats, class Cluster, int Weights>
class GatheringStageLoader : public DenseStageLoader<LayoutA, LayoutB, Repeats, Cluster, Weights, /*LoadsA=*/false> {
  using OfB = typename GatheringStageLoader::DenseStageLoader;
  static constexpr int kLanesOfRow = LayoutA::kLineBytes / kVectorBytes;
  static constexpr int kRowsAtOnce = arch::kWarpgroupSize / kLanesOfRow, kPasses = LayoutA::kRows / kRowsAtOnce;
  static_assert(LayoutA::kMajor == Major::K && Cluster::kN == 1, "each block gathers its own rows");
  static_assert(LayoutA::kRows % kRowsAtOnce == 0);

 public:
  cudaError_t encode(const Problem& problem, bool evicts_b_first) {
    if (problem.a2 || problem.a.row_stride * LayoutA::kElementBytes > UINT_MAX) return cudaErrorInvalidValue;
    a_ = static_cast<const char*>(problem.a.data);
    pitch_bytes_ = problem.a.row_stride * LayoutA::kElementBytes;
    rows_ = problem.groups.gathered_rows;
    k_ = problem.k;
    return OfB::encode(problem, evicts_b_first);
  }

  // The rows of A that a thread copies from, throughout a tile. Past the group's end they are negative.
  struct Sources {
    int rows[kPasses];
  };

  WARPGEMM_DEVICE Sources sources_of(OperandOrigins tile) const {
    Sources own;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile.a.row + pass * kRowsAtOnce + line();
      own.rows[pass] = row < tile.a_end ? rows_[row] : -1;
    }
    return own;
  }

  // By the whole warpgroup. Eight lanes copy each line, with zeros past K. A line without a source keeps what it held,
  // and its results are never stored. A lone warp issues slowly, so the rows wait in registers.
  WARPGEMM_DEVICE void copy(arch::SharedAddress stage, int k_tile, const Sources& own) const {
    const int along = static_cast<int>(threadIdx.x % kLanesOfRow) * (kVectorBytes / LayoutA::kElementBytes);
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat) {
      const int k = k_tile * OfB::kTileK + repeat * LayoutA::kTileK + along;
      const int bytes = min(max(k_ - k, 0), kVectorBytes / LayoutA::kElementBytes) * LayoutA::kElementBytes;
      const char* const from = a_ + (bytes > 0 ? std::int64_t{k} * LayoutA::kElementBytes : 0);
      const arch::SharedAddress to = stage + repeat * OfB::kRepeatBytes + LayoutA::offset(line(), along);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = own.rows[pass];
        if (row >= 0) {
          arch::copy_async(to + LayoutA::unswizzled(pass * kRowsAtOnce, 0),
                           from + std::uint64_t{static_cast<unsigned>(row)} * pitch_bytes_, bytes);
        }
      }
    }
  }

 private:
  static WARPGEMM_DEVICE int line() { return static_cast<int>(threadIdx.x % arch::kWarpgroupSize / kLanesOfRow); }

  const char* a_;
  const int* rows_;
  unsigned pitch_bytes_;
  int k_;
};

}  // namespace warpgemm::mainloop
