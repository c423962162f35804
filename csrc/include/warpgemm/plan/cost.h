// Estimates of time, in SM cycles, good enough to rank kernels. The Hopper constants are fitted to an H100's timings of
// every tile on the benchmark's layers, from 16 to 8192 rows; the others are rough.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/core/problem.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/kernel.h"
#include "warpgemm/plan/request.h"

namespace warpgemm::plan {

// Bytes a cycle for each SM, with all of them reading.
inline constexpr double kL2Rate = 51, kMemoryRate = 11;
// Bytes a cycle that one block reads element by element.
inline constexpr double kGatherRate = 10;
// Moving data costs power, and so clock, even where it hides behind the products.
inline constexpr double kCyclesPerFetchedByte = 0.0043;
// Cycles for each element of a tile: to store it, and for an activation or an input of the output's shape.
inline constexpr double kStoreCycles = 0.115, kFusionCycles = 0.19;
// From the end of one kernel to useful work in the next, without an early start and with one; and more for clusters.
inline constexpr double kLaunchCycles = 4000, kEarlyLaunchCycles = 2100, kClusterCycles = 750;

// With those that only fill up a cluster.
inline std::int64_t tile_count(const Kernel& kernel, const Gemm& gemm) {
  const auto along = [](std::int64_t size, std::int64_t tile, std::int64_t cluster) {
    return round_up(ceil_div(size, tile), cluster);
  };
  return gemm.batch * along(gemm.m, kernel.tile_m, kernel.cluster_m) *
         along(gemm.n, kernel.tile_n / (kernel.fusion == Fusion::Gated ? 2 : 1), kernel.cluster_n);
}

// Of distinct elements: what is broadcast counts once.
inline double operand_bytes(const Matrix& operand, Extent extent) {
  const double matrices = operand.batch_stride == 0 ? 1 : extent.batch;
  return matrices * extent.rows * extent.columns * size_of(operand.type);
}

struct Rates {
  double step = 190;
};
inline constexpr std::array<std::pair<std::string_view, double Rates::*>, 1> kRateNames = {{{"step", &Rates::step}}};
class CostModel {
 public:
  CostModel(const Gemm& gemm, const Device& device, const Rates& rates) : gemm_(gemm), device_(device), rates_(rates) {}
  double pass(double bytes) const { return kLaunchCycles + (bytes / (kMemoryRate * device_.sm_count)); }
  double product(const Kernel& kernel, Division division) const {
    const int parts = division.split * division.slices;
    const std::int64_t tiles = tile_count(kernel, gemm_) * parts;
    const auto waves = static_cast<double>(ceil_div<std::int64_t>(tiles, device_.sm_count));
    const double step = std::max(std::max(kernel.tile_m, 64) * kernel.tile_n * kernel.tile_k / double(kernel.rate) +
                                     (kernel.tile_m + kernel.tile_n) * kernel.tile_k / 200.,
                                 rates_.step) *
                        (kernel.gathers ? 8 : 1);
    const double main_loop = waves * ceil_div(gemm_.pairs() * ceil_div(gemm_.k, kernel.tile_k), parts) * step;
    const double bytes =
        operand_bytes(gemm_.a, gemm_.a_extent()) + operand_bytes(gemm_.b, gemm_.b_extent()) * (gemm_.b2 ? 2 : 1);
    const double epilogue = kernel.tile_m * kernel.tile_n * .08;
    return 3000 + std::max(main_loop, bytes / (12. * device_.sm_count)) +
           (kernel.schedule == Schedule::TakeTurns ? epilogue : waves * epilogue) +
           (parts > 1 ? 1000 + 2 * epilogue : 0) + (division.slices > 1 ? 5000 : 0) +
           (kernel.loop == MainLoop::Hopper ? 0 : 2000);
  }

 private:
  const Gemm& gemm_;
  const Device& device_;
  const Rates& rates_;
};
}  // namespace warpgemm::plan
