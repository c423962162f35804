// A loader for the Hopper loop whose rows of A are scattered, as an expert's tokens are. TMA cannot gather, so four
// producer warps copy them with cp.async, into the layout that TMA would have made. B still comes by TMA.
#pragma once

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/mainloop/tma_loader.cuh"

namespace warpgemm::mainloop {

template <class LayoutA, class LayoutB, int Repeats, class Cluster, int Weights>
class GatheringStageLoader : public DenseStageLoader<LayoutA, LayoutB, Repeats, Cluster, Weights, /*LoadsA=*/false> {
  using OfB = typename GatheringStageLoader::DenseStageLoader;
  static constexpr int kLanesOfRow = LayoutA::kLineBytes / kVectorBytes, kRowsAtOnce = kWarpSize / kLanesOfRow;
  static constexpr int kWarpRows = LayoutA::kRows / arch::kWarpgroupWarps, kNoRow = -1;
  static_assert(LayoutA::kMajor == Major::K && Cluster::kN == 1, "each block gathers its own rows");
  static_assert(kWarpRows <= kWarpSize && kWarpRows % kRowsAtOnce == 0);

 public:
  cudaError_t encode(const Problem& problem, bool evicts_b_first) {
    if (problem.a2 || problem.a.row_stride * LayoutA::kElementBytes > UINT_MAX) return cudaErrorInvalidValue;
    a_ = static_cast<const char*>(problem.a.data);
    pitch_bytes_ = problem.a.row_stride * LayoutA::kElementBytes;
    rows_ = problem.groups.gathered_rows;
    total_ = problem.m;
    k_ = problem.k;
    return OfB::encode(problem, evicts_b_first);
  }

  // The row of A that a lane stands for, throughout a tile. A producer has no registers for more than one.
  WARPGEMM_DEVICE int row_of_lane(OperandOrigins tile, int warp) const {
    const int row = tile.a.row + warp * kWarpRows + arch::lane_id();
    return row < total_ && arch::lane_id() < kWarpRows ? rows_[row] : kNoRow;
  }

  // By each of the warps. Eight lanes copy each line, and write zeros for a row that has no source, and past K.
  WARPGEMM_DEVICE void gather(arch::SharedAddress stage, int k_tile, int warp, int own_row) const {
    const int line = arch::lane_id() / kLanesOfRow;
    const int along = arch::lane_id() % kLanesOfRow * (kVectorBytes / LayoutA::kElementBytes);
#pragma unroll
    for (int repeat = 0; repeat < Repeats; ++repeat) {
      const int k = k_tile * OfB::kTileK + repeat * LayoutA::kTileK + along;
      const int bytes = min(max(k_ - k, 0), kVectorBytes / LayoutA::kElementBytes) * LayoutA::kElementBytes;
      const char* const from = a_ + (bytes > 0 ? std::int64_t{k} * LayoutA::kElementBytes : 0);
#pragma unroll 2
      for (int first = 0; first < kWarpRows; first += kRowsAtOnce) {
        const int row = __shfl_sync(~0U, own_row, first + line);
        arch::copy_async(stage + repeat * OfB::kRepeatBytes + LayoutA::offset(warp * kWarpRows + first + line, along),
                         from + static_cast<std::uint64_t>(static_cast<unsigned>(max(row, 0))) * pitch_bytes_,
                         row < 0 ? 0 : bytes);
      }
    }
  }

 private:
  const char* a_;
  const int* rows_;
  unsigned pitch_bytes_;
  int total_, k_;
};

}  // namespace warpgemm::mainloop
