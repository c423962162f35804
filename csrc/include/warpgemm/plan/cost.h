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
  return gemm.batch * along(gemm.m, kernel.tile_m, kernel.cluster_m) * along(gemm.n, kernel.tile_n / (kernel.fusion == Fusion::Gated ? 2 : 1), kernel.cluster_n);
}

// Of distinct elements: what is broadcast counts once.
inline double operand_bytes(const Matrix& operand, Extent extent) {
  const double matrices = operand.batch_stride == 0 ? 1 : extent.batch;
  return matrices * extent.rows * extent.columns * size_of(operand.type);
}

// One step of K of one tile, while `busy` is the share of SMs at work: bound by the tensor cores, or by L2.
inline double step_cycles(const Kernel& kernel, double busy) {
  const double rate = kernel.rate;
  const double multiplying = kernel.tile_m * kernel.tile_n * kernel.tile_k / rate;
  const int rows_fetched = (kernel.tile_m / kernel.cluster_n) + (kernel.tile_n / kernel.cluster_m);
  const double bytes = rows_fetched * kernel.tile_k * size_of(kernel.type);
  const double fetching = kernel.gathers ? bytes / kGatherRate : bytes * busy / kL2Rate;
  return std::max(multiplying + (kCyclesPerFetchedByte * bytes), fetching);
}

inline double kernel_cycles(const Kernel& kernel, Division division, const Gemm& gemm, const Device& device) {
  const int parts = division.split * division.slices;
  const std::int64_t tiles = tile_count(kernel, gemm) * parts;
  const auto waves = static_cast<double>(ceil_div<std::int64_t>(tiles, device.sm_count));
  const double busy = std::min(static_cast<double>(tiles) / device.sm_count, 1.0);
  const double main_loop = (parts > 1 ? 3000 : 0) + waves * ceil_div(gemm.pairs() * ceil_div(gemm.k, kernel.tile_k), parts) * step_cycles(kernel, busy);
  const double bytes = operand_bytes(gemm.a, gemm.a_extent()) + operand_bytes(gemm.b, gemm.b_extent());
  const double streaming = bytes / (kMemoryRate * device.sm_count);

  // Taking turns hides every epilogue but the last.
  const bool fused = gemm.activation != Activation::None || gemm.c || gemm.residual;
  const double epilogue = kernel.tile_m * kernel.tile_n * (kStoreCycles + (fused ? kFusionCycles : 0));
  const double exposed = kernel.schedule == Schedule::TakeTurns ? epilogue : waves * epilogue;

  const double launch = kernel.loop == MainLoop::Hopper ? kEarlyLaunchCycles : kLaunchCycles;
  const bool clustered = kernel.cluster_m * kernel.cluster_n > 1;
  return launch + (clustered ? kClusterCycles : 0) + std::max(main_loop, streaming) + exposed;
}

// One more kernel, which moves `bytes`.
inline double pass_cycles(double bytes, const Device& device) { return kLaunchCycles + (bytes / (kMemoryRate * device.sm_count)); }

}  // namespace warpgemm::plan
