// Estimates of time, in SM cycles, good enough to rank kernels:
//
//   a k-tile   is bound by the tensor cores, or by L2
//   a tile     is its k-tiles and its epilogue
//   a product  is a launch, and then its waves of tiles or the streaming of its bytes, whichever is longer
//
// The rates are fitted to the Hopper kernels. The multistage ones borrow them, with a few rough figures of their own.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "warpgemm/arch/tags.h"
#include "warpgemm/core/problem.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/kernel.h"
#include "warpgemm/plan/rates.h"
#include "warpgemm/plan/request.h"
#include "warpgemm/scheduler/l2_policy.h"

namespace warpgemm::plan {

// It counts tiles that only fill up a cluster.
inline std::int64_t tile_count(const Kernel& kernel, const Problem& problem) {
  const auto along = [](int size, int tile, int cluster) {
    return std::int64_t{ceil_div(size, tile * cluster)} * cluster;
  };
  return problem.batch * along(problem.m, kernel.tile_m, kernel.cluster_m) *
         along(problem.n, kernel.output_columns, kernel.cluster_n);
}

// Of distinct elements: what is broadcast counts once.
inline double operand_bytes(const Matrix& operand, Extent extent) {
  const double matrices = operand.batch_stride == 0 ? 1 : extent.batch;
  return matrices * extent.rows * extent.columns * size_of(operand.type);
}

class CostModel {
 public:
  CostModel(const Problem& problem, const EpilogueSummary& epilogue, const Device& device, const Rates& rates)
      : problem_(problem),
        epilogue_(epilogue),
        sms_(device.sm_count),
        shared_bytes_(device.shared_bytes),
        rates_(rates) {
    const double operands =
        operand_bytes(problem.a, problem.a_extent()) + (epilogue.accumulators * weight_bytes(problem));
    bytes_ = (problem.k_segments() * operands) +
             ((1.0 + epilogue.extra_tiles) * problem.batch * problem.m * problem.n * size_of(epilogue.results));
  }

  // One more kernel, which only moves `bytes`.
  [[nodiscard]] double pass(double bytes) const { return kPassCycles + (bytes / (rates_.memory * sms_)); }

  [[nodiscard]] double product(const Kernel& kernel, SplitK split) const {
    const int parts = split.parts();
    const std::int64_t blocks = std::max<std::int64_t>(tile_count(kernel, problem_) * parts, 1);
    const int k_tiles = ceil_div(problem_.k_tiles(kernel.tile_k), parts);
    const double filled = static_cast<double>(blocks) / sms_;
    const int usable = std::max(arch::sms_in_clusters(sms_, kernel.cluster_size()), 1);
    const double waves = std::ceil(static_cast<double>(blocks) / usable);

    const scheduler::Tiling tiling{.tile_m = kernel.tile_m,
                                   .tile_n = kernel.tile_n,
                                   .cluster_tiles = static_cast<int>(std::min(blocks, kMaxExtent)),
                                   .cluster_size = kernel.cluster_size() * split.cluster,
                                   .k_lines = k_tiles * k_lines(kernel)};
    const scheduler::L2Policy l2 = scheduler::l2_policy(problem_, tiling, sms_);

    const double loop = k_tiles * k_tile(kernel, split, blocks, l2);
    const double ending = epilogue(kernel);
    const double paid_waves = waves - (rates_.spare_power * (waves - filled));
    // Ping-pong hides each epilogue but the last, the better the shorter it is beside the loop.
    const double shown = rates_.unhidden * ending * ending / std::max(loop + ending, 1.0);
    const double computing = kernel.schedule == Schedule::PingPong
                                 ? (paid_waves * loop) + ((waves - 1) * shown) + ending
                                 : paid_waves * (loop + ending);
    const double streaming = bytes_ / (rates_.memory * sms_) * (1 + (rates_.half_idle * ((waves / filled) - 1))) *
                             (1 + (rates_.cluster_split_memory * (split.cluster - 1)));
    return start(kernel, l2) + longer(computing, streaming) + reduction(kernel, split);
  }

 private:
  static constexpr double kPassCycles = 3000, kMultistageLaunchCycles = 4000, kMultistageWaitCycles = 400;
  static constexpr double kUnalignedRate = 10;  // bytes a cycle that one block reads element by element

  // A packed weight's bytes, over those of a 16-bit one.
  static double share_of_bytes(Packing packing) {
    return std::array{1.0, 0.5625, 0.5, 0.27}.at(static_cast<std::size_t>(packing));
  }

  static double weight_bytes(const Problem& problem) {
    if (problem.packing == Packing::None) return operand_bytes(problem.b, problem.b_extent());
    return share_of_bytes(problem.packing) * problem.n * problem.k * size_of(problem.a.type);
  }

  // The lines of 128 bytes that a row of A has in a k-tile.
  static int k_lines(const Kernel& kernel) { return kernel.tile_k * size_of(kernel.type) / 128; }

  // The fragments of 64 rows in which wgmma multiplies a tile.
  static int fragments(const Kernel& kernel) {
    return ceil_div(kernel.packing == Packing::None ? kernel.tile_m : kernel.tile_n, 64);
  }

  // Three ways for two limits to get in each other's way, from much to little. The last is a maximum that still grows
  // with the smaller time, so that it breaks ties.
  static double together(double first, double second) { return std::sqrt((first * first) + (second * second)); }
  static double overlapped(double first, double second) { return std::sqrt(together(first * first, second * second)); }
  static double longer(double first, double second) { return std::sqrt(overlapped(first * first, second * second)); }

  [[nodiscard]] double start(const Kernel& kernel, const scheduler::L2Policy& l2) const {
    if (kernel.loop == MainLoop::Multistage) return kMultistageLaunchCycles;
    const bool has_one_consumer = fragments(kernel) == 1 && kernel.schedule == Schedule::Cooperative;
    const double cluster = has_one_consumer ? rates_.single_consumer_cluster : rates_.cluster;
    return rates_.launch + (kernel.cluster_size() > 1 ? cluster : 0) + (l2.uses_pdl ? 0 : rates_.without_pdl);
  }

  [[nodiscard]] double k_tile(const Kernel& kernel, SplitK split, std::int64_t blocks,
                              const scheduler::L2Policy& l2) const {
    const int line_bytes = kernel.tile_k * size_of(kernel.type);
    const double a_bytes = 1.0 * std::min(kernel.tile_m, problem_.m) * line_bytes / kernel.cluster_n;
    const double b_bytes = share_of_bytes(kernel.packing) * kernel.tile_n * line_bytes / kernel.cluster_m;
    if (kernel.loads_unaligned) return (a_bytes + b_bytes) / kUnalignedRate;

    const double products = 1.0 * kernel.tile_n * kernel.tile_k / kernel.rate;  // for each row
    const double busy = std::min(static_cast<double>(blocks) / sms_, 1.0);
    // Neighbours share nothing in a cluster split-K. They also fall out of step when only some of them sum rows.
    const bool sums_rows = problem_.row_sums && kernel.sums_rows;
    const bool is_alone = split.cluster > 1 || (sums_rows && kernel.cluster_size() == 1 && split.workspace == 1);
    double fetching =
        busy * (is_alone ? (a_bytes + b_bytes) / rates_.l2_alone : (a_bytes / rates_.l2_a) + (b_bytes / rates_.l2_b));
    if (kernel.loop == MainLoop::Multistage) {
      // Blocks that share an SM wait for their stages at the same time, and a deep pipeline waits less.
      const double waiting = kMultistageWaitCycles * 4 / std::max(kernel.stages, 4);
      const std::int64_t sharing = std::clamp<std::int64_t>(ceil_div<std::int64_t>(blocks, sms_), 1,
                                                            std::max(shared_bytes_ / kernel.shared_bytes, 1));
      return together((kernel.tile_m * products) + (waiting / static_cast<double>(sharing)), fetching);
    }

    const bool shares_larger = problem_.m <= problem_.n || l2.raster_group_rows == kernel.tile_m;
    if (!l2.uses_pdl && shares_larger && !is_alone && split.workspace == 1) fetching /= rates_.in_order;
    if (kernel.cluster_size() == 1 && blocks > sms_)
      fetching *= 1 + (rates_.drift * std::log2(std::ceil(static_cast<double>(blocks) / sms_)));

    const double shortest = k_lines(kernel) > 1 ? rates_.shortest_deep_k_tile : rates_.shortest_k_tile;
    const double filling = k_lines(kernel) * zero_lines(kernel) * rates_.zero_line;
    return overlapped(std::max({multiplying(kernel), shortest, filling}), fetching);
  }

  // A k-tile's fragments. Each pays for reading wgmma's A, and some for work in registers, which a single
  // consumer cannot hide behind another's products.
  [[nodiscard]] double multiplying(const Kernel& kernel) const {
    const int columns = kernel.packing == Packing::None ? kernel.tile_n : kernel.tile_m;
    double more = std::array{0.0, rates_.sparse_metadata, rates_.unpacking_int8, rates_.unpacking_int4}.at(
        static_cast<std::size_t>(kernel.packing));
    if (kernel.type == DataType::Float8E4M3 || kernel.type == DataType::Float8E5M2)
      more = columns * rates_.fp8_promotion;
    if (fragments(kernel) == 1) more *= rates_.single_consumer;
    return fragments(kernel) *
           ((64.0 * columns * kernel.tile_k / kernel.rate) + (k_lines(kernel) * (rates_.reading_a + more)));
  }

  // The lines that TMA fills with zeros in each k-tile of an edge tile. A K-major A that no cluster shares has a box of
  // its own there.
  [[nodiscard]] double zero_lines(const Kernel& kernel) const {
    const auto past_edge = [](int size, int tile, int cluster) {
      return std::min(round_up(size, tile * cluster) - size, tile);
    };
    const double of_b =
        1.0 * past_edge(problem_.n, kernel.output_columns, kernel.cluster_n) * kernel.tile_n / kernel.output_columns;
    const double of_a = kernel.major_a == Major::K && kernel.cluster_size() == 1
                            ? 0
                            : past_edge(problem_.m, kernel.tile_m, kernel.cluster_m);
    return (of_a / kernel.cluster_n) + (of_b / kernel.cluster_m);
  }

  [[nodiscard]] double epilogue(const Kernel& kernel) const {
    const double storing = std::min(kernel.tile_m, round_up(problem_.m, 16)) * kernel.tile_n * rates_.stored;
    const double each = (epilogue_.is_activated ? rates_.activated : 0) + (epilogue_.extra_tiles * rates_.moved);
    return rates_.tile + storing + (std::max(kernel.tile_m, 64) * kernel.output_columns * each);
  }

  [[nodiscard]] double reduction(const Kernel& kernel, SplitK split) const {
    const auto [cluster, workspace] = split;
    const double sent = 1.0 * std::min(kernel.tile_m, problem_.m) * kernel.tile_n * (cluster - 1) / cluster;
    return (cluster > 1 ? (cluster * rates_.cluster_split) + (sent * rates_.cluster_split_element) : 0) +
           (workspace > 1
                ? rates_.workspace_split + (rates_.workspace_split_element * workspace * problem_.m * problem_.n)
                : 0);
  }

  const Problem& problem_;
  const EpilogueSummary& epilogue_;
  int sms_, shared_bytes_;
  const Rates& rates_;
  double bytes_ = 0;  // that must cross from or to memory
};

}  // namespace warpgemm::plan
