// Estimates of time, in SM cycles, good enough to rank kernels:
//
//   a step     is bound by the tensor cores, or by L2
//   a tile     is its steps and its epilogue
//   a product  is a launch, and then its waves of tiles or the streaming of its bytes, whichever is longer
//
// The rates are fitted to the Hopper kernels. The multistage ones borrow them, with a few rough figures of their own.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/problem.h"
#include "warpgemm/kernel/manner.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/kernel.h"
#include "warpgemm/plan/rates.h"
#include "warpgemm/plan/request.h"

namespace warpgemm::plan {

// With those that only fill up a cluster.
inline std::int64_t tile_count(const Kernel& kernel, const Gemm& gemm) {
  const auto along = [](int size, int tile, int cluster) {
    return std::int64_t{ceil_div(size, tile * cluster)} * cluster;
  };
  return gemm.batch * along(gemm.m, kernel.tile_m, kernel.cluster_m) *
         along(gemm.n, kernel.output_columns(), kernel.cluster_n);
}

// Of distinct elements: what is broadcast counts once.
inline double operand_bytes(const Matrix& operand, Extent extent) {
  const double matrices = operand.batch_stride == 0 ? 1 : extent.batch;
  return matrices * extent.rows * extent.columns * size_of(operand.type);
}

class CostModel {
 public:
  CostModel(const Gemm& gemm, const Device& device, const Rates& rates)
      : gemm_(gemm),
        sms_(device.sm_count),
        shared_bytes_(device.shared_bytes),
        rates_(rates),
        further_matrices_(further_matrices(gemm)) {
    const int weights = gemm.fusion == Fusion::Gated ? 2 : 1;
    const double operands = operand_bytes(gemm.a, gemm.a_extent()) + (weights * weight_bytes(gemm));
    bytes_ = (gemm.pairs() * operands) +
             ((1.0 + further_matrices_) * gemm.batch * gemm.m * gemm.n * size_of(gemm.result_type()));
  }

  // One more kernel, which only moves `bytes`.
  [[nodiscard]] double pass(double bytes) const { return kPassCycles + (bytes / (rates_.memory * sms_)); }

  [[nodiscard]] double product(const Kernel& kernel, Division division) const {
    const int parts = division.split * division.slices;
    const std::int64_t blocks = std::max<std::int64_t>(tile_count(kernel, gemm_) * parts, 1);
    const int steps = ceil_div(gemm_.pairs() * ceil_div(gemm_.k, kernel.tile_k), parts);
    const double filled = static_cast<double>(blocks) / sms_;
    const int usable = std::max(arch::sms_in_clusters(sms_, kernel.cluster_size()), 1);
    const double waves = std::ceil(static_cast<double>(blocks) / usable);

    const kernel::Work work{.tile_m = kernel.tile_m,
                            .tile_n = kernel.tile_n,
                            .tiles = static_cast<int>(std::min(blocks, kMaxExtent)),
                            .cluster_size = kernel.cluster_size() * division.split,
                            .steps = steps * depth(kernel)};
    const kernel::Manner manner = kernel::manner_of(gemm_, work, sms_);

    const double loop = steps * step(kernel, division, blocks, manner);
    const double finishing = epilogue(kernel);
    const double paid_waves = waves - (rates_.spare_power * (waves - filled));
    // Taking turns hides each epilogue but the last, the better the shorter it is beside the loop.
    const double shown = rates_.unhidden * finishing * finishing / std::max(loop + finishing, 1.0);
    const double computing = kernel.schedule == Schedule::TakeTurns
                                 ? (paid_waves * loop) + ((waves - 1) * shown) + finishing
                                 : paid_waves * (loop + finishing);
    const double streaming = bytes_ / (rates_.memory * sms_) * (1 + (rates_.thin * ((waves / filled) - 1))) *
                             (1 + (rates_.split_memory * (division.split - 1)));
    return start(kernel, manner) + longer(computing, streaming) + adding_up(kernel, division);
  }

 private:
  static constexpr double kPassCycles = 3000, kMultistageLaunchCycles = 4000, kMultistageWaitCycles = 400;
  static constexpr double kGatherRate = 10;  // bytes a cycle that one block reads element by element

  static int further_matrices(const Gemm& gemm) {
    if (gemm.fusion == Fusion::Derivative) return 2;
    if (gemm.fusion == Fusion::GatedDerivative) return 4;
    return (gemm.c || gemm.residual ? 1 : 0) + (gemm.preactivation ? 1 : 0) + (gemm.up_preactivation ? 1 : 0);
  }

  // Of a 16-bit weight's.
  static double share_of_bytes(Packing packing) {
    return std::array{1.0, 0.5625, 0.5, 0.27}.at(static_cast<std::size_t>(packing));
  }

  static double weight_bytes(const Gemm& gemm) {
    if (gemm.packing == Packing::None) return operand_bytes(gemm.b, gemm.b_extent());
    return share_of_bytes(gemm.packing) * gemm.n * gemm.k * size_of(gemm.a.type);
  }

  // Of a step, in units of 128 bytes of A.
  static int depth(const Kernel& kernel) { return kernel.tile_k * size_of(kernel.type) / 128; }

  // Of 64 rows, as wgmma multiplies a tile.
  static int strips(const Kernel& kernel) {
    return ceil_div(kernel.packing == Packing::None ? kernel.tile_m : kernel.tile_n, 64);
  }

  // Three ways for two limits to get in each other's way, from much to little. The last is a maximum that still grows
  // with the smaller time, so that it breaks ties.
  static double together(double first, double second) { return std::sqrt((first * first) + (second * second)); }
  static double overlapped(double first, double second) { return std::sqrt(together(first * first, second * second)); }
  static double longer(double first, double second) { return std::sqrt(overlapped(first * first, second * second)); }

  [[nodiscard]] double start(const Kernel& kernel, const kernel::Manner& manner) const {
    if (kernel.loop == MainLoop::Multistage) return kMultistageLaunchCycles;
    const bool is_lone = strips(kernel) == 1 && kernel.schedule == Schedule::SharedTile;
    const double cluster = is_lone ? rates_.lone_cluster : rates_.cluster;
    return rates_.launch + (kernel.cluster_size() > 1 ? cluster : 0) + (manner.starts_early ? 0 : rates_.late);
  }

  [[nodiscard]] double step(const Kernel& kernel, Division division, std::int64_t blocks,
                            const kernel::Manner& manner) const {
    const int line_bytes = kernel.tile_k * size_of(kernel.type);
    const double a_bytes = 1.0 * std::min(kernel.tile_m, gemm_.m) * line_bytes / kernel.cluster_n;
    const double b_bytes = share_of_bytes(kernel.packing) * kernel.tile_n * line_bytes / kernel.cluster_m;
    if (kernel.gathers) return (a_bytes + b_bytes) / kGatherRate;

    const double products = 1.0 * kernel.tile_n * kernel.tile_k / kernel.rate;  // for each row
    const double busy = std::min(static_cast<double>(blocks) / sms_, 1.0);
    // Neighbours share nothing in a split. Over a whole K, they fall out of step where only some of them sum rows.
    const bool sums_rows = gemm_.row_sums && kernel.sums_rows;
    const bool is_alone = division.split > 1 || (sums_rows && kernel.cluster_size() == 1 && division.slices == 1);
    double fetching =
        busy * (is_alone ? (a_bytes + b_bytes) / rates_.l2_alone : (a_bytes / rates_.l2_a) + (b_bytes / rates_.l2_b));
    if (kernel.loop == MainLoop::Multistage) {
      // Blocks that share an SM wait for their steps at the same time, and a long ring waits less.
      const double waiting = kMultistageWaitCycles * 4 / std::max(kernel.stages, 4);
      const std::int64_t sharing = std::clamp<std::int64_t>(ceil_div<std::int64_t>(blocks, sms_), 1,
                                                            std::max(shared_bytes_ / kernel.shared_bytes, 1));
      return together((kernel.tile_m * products) + (waiting / static_cast<double>(sharing)), fetching);
    }

    const bool shares_larger = gemm_.m <= gemm_.n || manner.band_rows == kernel.tile_m;
    if (!manner.starts_early && shares_larger && !is_alone && division.slices == 1) fetching /= rates_.in_order;
    if (kernel.cluster_size() == 1 && blocks > sms_)
      fetching *= 1 + (rates_.drift * std::log2(std::ceil(static_cast<double>(blocks) / sms_)));

    const double shortest = depth(kernel) > 1 ? rates_.shortest_deep_step : rates_.shortest_step;
    const double filling = depth(kernel) * zero_lines(kernel) * rates_.zero_line;
    return overlapped(std::max({multiplying(kernel), shortest, filling}), fetching);
  }

  // A step's strips of 64 rows. Each pays for reading wgmma's A, and some for work in registers, of which a lone
  // warpgroup has no other's products to hide any.
  [[nodiscard]] double multiplying(const Kernel& kernel) const {
    const int columns = kernel.packing == Packing::None ? kernel.tile_n : kernel.tile_m;
    double more = std::array{0.0, rates_.sparse_step, rates_.int8_step, rates_.int4_step}.at(
        static_cast<std::size_t>(kernel.packing));
    if (kernel.type == DataType::Float8E4M3 || kernel.type == DataType::Float8E5M2) more = columns * rates_.promoted;
    if (strips(kernel) == 1) more *= rates_.lone;
    return strips(kernel) *
           ((64.0 * columns * kernel.tile_k / kernel.rate) + (depth(kernel) * (rates_.warpgroup_step + more)));
  }

  // That a block of the last tile fills in at each step. A K-major A that no cluster shares has a box of its own there.
  [[nodiscard]] double zero_lines(const Kernel& kernel) const {
    const auto past_edge = [](int size, int tile, int cluster) {
      return std::min(round_up(size, tile * cluster) - size, tile);
    };
    const double of_b =
        1.0 * past_edge(gemm_.n, kernel.output_columns(), kernel.cluster_n) * kernel.tile_n / kernel.output_columns();
    const double of_a = kernel.major_a == Major::K && kernel.cluster_size() == 1
                            ? 0
                            : past_edge(gemm_.m, kernel.tile_m, kernel.cluster_m);
    return (of_a / kernel.cluster_n) + (of_b / kernel.cluster_m);
  }

  [[nodiscard]] double epilogue(const Kernel& kernel) const {
    const double storing = std::min(kernel.tile_m, round_up(gemm_.m, 16)) * kernel.tile_n * rates_.stored;
    const double each =
        (gemm_.activation == Activation::None ? 0 : rates_.activated) + (further_matrices_ * rates_.moved);
    return rates_.tile + storing + (std::max(kernel.tile_m, 64) * kernel.output_columns() * each);
  }

  [[nodiscard]] double adding_up(const Kernel& kernel, Division division) const {
    const auto [split, slices] = division;
    const double sent = 1.0 * std::min(kernel.tile_m, gemm_.m) * kernel.tile_n * (split - 1) / split;
    return (split > 1 ? (split * rates_.split) + (sent * rates_.split_sum) : 0) +
           (slices > 1 ? rates_.slices + (rates_.slice_sum * slices * gemm_.m * gemm_.n) : 0);
  }

  const Gemm& gemm_;
  int sms_, shared_bytes_;
  const Rates& rates_;
  int further_matrices_;  // than the output, that the epilogue reads or writes
  double bytes_ = 0;      // that must cross from or to memory
};

}  // namespace warpgemm::plan
