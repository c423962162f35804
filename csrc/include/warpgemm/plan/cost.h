// Estimates of time, in SM cycles, good enough to rank kernels:
//
//   a k-tile   is bound by the tensor cores, by L2's bandwidth, or by its latency
//   a tile     is its k-tiles and its epilogue
//   a product  is a launch, and then its waves of tiles or the streaming of its bytes, whichever is longer
//
// The built-in rates are fitted to the Hopper kernels. The multistage ones borrow them, with a few rough ones of their
// own.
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

// The number of tiles, including those outside the output that only fill up a cluster.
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
    for (const Term& term : problem.terms) {
      bytes_ += operand_bytes(term.a, {problem.batch, problem.m, term.k}) +
                (epilogue.accumulators * operand_bytes(term.b, {problem.batch, problem.n, term.k}));
    }
  }

  // One more kernel, which only moves `bytes`.
  [[nodiscard]] double pass(double bytes) const { return kPassCycles + (bytes / (rates_.memory * sms_)); }

  [[nodiscard]] double product(const Kernel& kernel, SplitK split) const {
    if (kernel.loop == MainLoop::DotProduct) return dot_products();
    const int parts = split.parts();
    const std::int64_t blocks = std::max<std::int64_t>(tile_count(kernel, problem_) * parts, 1);
    const int k_tiles = ceil_div(problem_.k_tiles(kernel.tile_k), parts);
    const double filled = static_cast<double>(blocks) / sms_;
    const int usable = std::max(arch::sms_in_clusters(sms_, kernel.cluster_size()), 1);
    const double waves = std::ceil(static_cast<double>(blocks) / usable);

    const double loop = k_tiles * k_tile(kernel, split, blocks, waves) * power_factor(kernel) *
                        long_run_factor(kernel, waves * k_tiles);
    const double ending = epilogue(kernel);
    const double paid_waves = waves - (rates_.spare_power * (waves - filled));
    // Ping-pong hides each epilogue but the last, the better the shorter it is beside the loop. But each of the
    // two consumers still runs half of the loops and epilogues, one after the other.
    const double shown = rates_.unhidden * ending * ending / std::max(loop + ending, 1.0);
    const double alternating =
        std::max((paid_waves * loop) + ((waves - 1) * shown) + ending, ((waves * (loop + ending)) + ending) / 2);
    const double computing = kernel.schedule == Schedule::PingPong ? alternating : paid_waves * (loop + ending);
    const double streaming = bytes_ / (rates_.memory * sms_) * (1 + (rates_.half_idle * ((waves / filled) - 1))) *
                             (1 + (rates_.cluster_split_memory * (split.cluster - 1))) *
                             (kernel.major_b == Major::MN && kernel.tile_n < 64 ? rates_.half_lines_memory : 1);
    const double overlap = waves > 1 ? rates_.overlap : rates_.one_wave_overlap;
    return start(kernel) + longer(computing, streaming) + (overlap * std::min(computing, streaming)) +
           reduction(kernel, split);
  }

 private:
  static constexpr double kPassCycles = 3000;
  static constexpr double kDirectCycles = 0.15;  // more for each output, unless the epilogue has aligned 16-bit rows
  static constexpr double kDotProductRate = 24, kScatteredDotProductRate = 0.6;  // multiply-adds a cycle on one SM
  static constexpr double kUnalignedRate = 10;  // bytes a cycle that one block reads element by element

  // A packed weight's bytes, over those that it would have in A's type.
  static double share_of_bytes(Packing packing) {
    return std::array{1.0, 0.5625, 0.5, 0.27, 0.52, 1.0}.at(static_cast<std::size_t>(packing));
  }

  static double weight_bytes(const Problem& problem) {
    const Matrix dense{.type = problem.a.type, .batch_stride = problem.b.batch_stride};
    return share_of_bytes(problem.packing) * operand_bytes(dense, {problem.batch, problem.n, problem.k});
  }

  // The lines of 128 bytes that a row of A has in a k-tile.
  static int k_lines(const Kernel& kernel) { return kernel.tile_k * size_of(kernel.type) / 128; }

  // The fragments of 64 rows in which wgmma multiplies a tile.
  static int fragments(const Kernel& kernel) {
    return ceil_div(kernel.swaps_operands ? kernel.tile_n : kernel.tile_m, 64);
  }

  // Three ways for two limits to get in each other's way, from much to little. The last is a maximum that still grows
  // with the smaller time, so that it breaks ties.
  static double together(double first, double second) { return std::sqrt((first * first) + (second * second)); }
  static double overlapped(double first, double second) { return std::sqrt(together(first * first, second * second)); }
  static double longer(double first, double second) { return std::sqrt(overlapped(first * first, second * second)); }

  // Each output also pays for its epilogue, about as much as for 16 terms. From 64 terms on, adjacent lanes run along
  // K, and read a sector for each element unless K is contiguous.
  [[nodiscard]] double dot_products() const {
    const bool is_scattered = problem_.k >= 64 && (problem_.a.column_stride != 1 || problem_.b.column_stride != 1);
    const double terms =
        1.0 * problem_.batch * problem_.m * problem_.n * ((1.0 * problem_.k_segments() * problem_.k) + 16);
    const double multiplying = terms / (is_scattered ? kScatteredDotProductRate : kDotProductRate);
    return rates_.multistage_launch + (std::max(multiplying, 1.3 * bytes_ / rates_.memory) / sms_);
  }

  [[nodiscard]] double start(const Kernel& kernel) const {
    if (kernel.loop == MainLoop::Multistage) return rates_.multistage_launch;
    return rates_.launch + (kernel.cluster_size() > 1 ? rates_.cluster : 0) +
           (kernel.has_runtime_tile() ? rates_.runtime_tile : 0);
  }

  [[nodiscard]] double k_tile(const Kernel& kernel, SplitK split, std::int64_t blocks, double waves) const {
    if (kernel.loads_unaligned) return (bytes_of_a(kernel) + bytes_of_b(kernel)) / kUnalignedRate;
    if (kernel.loop == MainLoop::Multistage) {
      // Blocks that share an SM wait for their stages at the same time, and a deep pipeline waits less.
      const double waiting = rates_.multistage_wait * 4 / std::max(kernel.stages, 4);
      const double sharing = std::clamp<double>(waves, 1, std::max(shared_bytes_ / kernel.shared_bytes, 1));
      const double products = rates_.multistage_products * kernel.tile_m * kernel.tile_n * kernel.tile_k / kernel.rate;
      const double busy = std::min(static_cast<double>(blocks) / sms_, 1.0);
      return together(products + (waiting / sharing), busy * ((bytes_of_a(kernel) / rates_.multistage_l2_a) +
                                                              (bytes_of_b(kernel) / rates_.multistage_l2_b)));
    }

    const bool multicasts = kernel.cluster_size() > 1;
    const double usual =
        std::max(multiplying(kernel), k_lines(kernel) > 1 ? rates_.shortest_deep_k_tile : rates_.shortest_k_tile);
    const double computing =
        usual + edge_delay(kernel, usual, waves) + (kernel.has_runtime_tile() ? rates_.runtime_k_tile : 0);
    const double drift_rate = kernel.packing == Packing::Sparse ? rates_.sparse_drift : rates_.drift;
    const double drift = multicasts ? 1 : 1 + (drift_rate * std::log2(waves));
    const double latency = rates_.load_latency + (multicasts ? rates_.multicast_latency / kernel.cluster_size() : 0);
    return overlapped(overlapped(computing, latency / (kernel.stages - 1)),
                      overlapped(drift * fetching(kernel, split, blocks), requesting(kernel)));
  }

  [[nodiscard]] double requesting(const Kernel& kernel) const {
    return (bytes_of_a(kernel) + bytes_of_b(kernel)) / rates_.tma;
  }

  // A long product runs at the GPU's power limit, where the energy that multicast saves becomes clock speed.
  [[nodiscard]] double power_factor(const Kernel& kernel) const {
    constexpr double kProductsToReachLimit = 5e10;
    const double share = std::min(1.0 * problem_.m * problem_.n * problem_.k / kProductsToReachLimit, 1.0);
    return kernel.cluster_size() == 1 ? 1 + (share * rates_.power_without_multicast) : 1;
  }

  // In a weight's gradient that takes milliseconds, some runs of a ping-pong kernel are 10 to 25% slower than others,
  // while a cooperative kernel's time holds. Such runs are too rare in a sweep for this to be fitted.
  static double long_run_factor(const Kernel& kernel, double k_tiles_a_block) {
    constexpr double kLongRun = 4000, kExpectedLoss = 1.1;
    const bool is_at_risk = kernel.schedule == Schedule::PingPong && kernel.major_a == Major::MN;
    return is_at_risk && k_tiles_a_block > kLongRun ? kExpectedLoss : 1;
  }

  // What one block reads from L2 for a k-tile.
  [[nodiscard]] double bytes_of_a(const Kernel& kernel) const {
    const double rows = std::min(kernel.tile_m, problem_.m) * line_factor(kernel.major_a, kernel.tile_m);
    return rows * kernel.tile_k * size_of(kernel.type) / kernel.cluster_n;
  }
  [[nodiscard]] double bytes_of_b(const Kernel& kernel) const {
    const double rows = share_of_bytes(kernel.packing) * kernel.tile_n * line_factor(kernel.major_b, kernel.tile_n);
    return rows * kernel.tile_k * size_of(kernel.type) / kernel.cluster_m;
  }
  [[nodiscard]] double line_factor(Major major, int rows) const {
    return major == Major::MN && rows % 64 != 0 ? rates_.half_lines : 1;
  }

  // L2 merges the requests of neighbouring blocks. Those run down a raster group and share B, and then across it and
  // share A.
  [[nodiscard]] double fetching(const Kernel& kernel, SplitK split, std::int64_t blocks) const {
    // Idle SMs leave the others only a part of their bandwidth.
    const double busy = std::sqrt(std::min(static_cast<double>(blocks) / sms_, 1.0));
    const double a = busy * bytes_of_a(kernel), b = busy * bytes_of_b(kernel);
    // Neighbours share nothing in a cluster split-K. They also fall out of step when only some of them sum rows.
    const bool sums_rows = problem_.row_sums && kernel.sums_rows;
    if (split.cluster > 1 || (sums_rows && kernel.cluster_size() == 1 && split.workspace == 1))
      return (a + b) / rates_.l2_alone;

    const scheduler::Tiling tiling{.tile_m = kernel.tile_m,
                                   .tile_n = kernel.tile_n,
                                   .cluster_tiles = static_cast<int>(std::min(blocks, kMaxExtent)),
                                   .cluster_size = kernel.cluster_size()};
    const int group_rows = std::min(problem_.m, scheduler::l2_policy(problem_, tiling, sms_).raster_group_rows);
    const double near = std::max(rates_.neighbours / kernel.cluster_size(), 1.0);
    const double down = std::clamp<double>(ceil_div(group_rows, kernel.tile_m * kernel.cluster_m), 1, near);
    const double across =
        std::clamp<double>(ceil_div(problem_.n, kernel.output_columns * kernel.cluster_n), 1, near / down);
    return (a / rates_.l2_a) + (b / rates_.l2_b) + (((a / across) + (b / down)) / rates_.l2_distinct);
  }

  // A k-tile's fragments. Some pay for work in registers, which a single consumer cannot hide behind another's
  // products.
  [[nodiscard]] double multiplying(const Kernel& kernel) const {
    const int columns = kernel.swaps_operands ? kernel.tile_m : kernel.tile_n;
    const double int8_groups = rates_.unpacking_int8 + (rates_.unpacking_int4 / 2);  // a rough figure
    double more =
        std::array{0.0, rates_.sparse_metadata, rates_.unpacking_int8, rates_.unpacking_int4, int8_groups, 0.0}.at(
            static_cast<std::size_t>(kernel.packing));
    if (kernel.type == DataType::Float8E4M3 || kernel.type == DataType::Float8E5M2)
      more = columns * rates_.fp8_promotion;
    if (fragments(kernel) == 1) more *= rates_.single_consumer;
    return fragments(kernel) * ((64.0 * columns * kernel.tile_k / kernel.rate) + (k_lines(kernel) * more));
  }

  // TMA is slow to fill in zeros past an edge, and to read an MN-major operand that is narrower than a sector. This is
  // what that adds to an average k-tile of the unluckiest block.
  [[nodiscard]] double edge_delay(const Kernel& kernel, double usual, double waves) const {
    double cycles = 0, share = 0;
    const auto add_edge = [&](int size, int tile, int cluster, int multicast, Major major, int zero_lines_a_row) {
      const int zero_lines = std::min(round_up(size, tile * cluster) - size, tile) * zero_lines_a_row;
      const int short_lines = major == Major::MN && size < 16 ? 64 : 0;
      cycles += ((zero_lines * rates_.zero_line) + (short_lines * rates_.partial_sector)) * k_lines(kernel) / multicast;
      if (zero_lines + short_lines > 0) share = std::max(share, 1.0 / std::max(ceil_div(size, tile * cluster), 1));
    };
    // Two kinds of edge are not filled: that of a K-major A that no cluster shares, and that of a swapped kernel's B.
    const bool has_own_box = kernel.major_a == Major::K && kernel.cluster_size() == 1 && !kernel.has_runtime_tile();
    add_edge(problem_.m, kernel.tile_m, kernel.cluster_m, kernel.cluster_n, kernel.major_a, has_own_box ? 0 : 1);
    add_edge(problem_.n, kernel.output_columns, kernel.cluster_n, kernel.cluster_m, kernel.major_b,
             kernel.has_runtime_tile() ? 0 : epilogue_.accumulators);
    if (cycles == 0) return 0;
    return std::max(cycles + requesting(kernel) - usual, 0.0) *
           std::min(std::ceil(rates_.edge_waves * waves * share) / waves, 1.0);
  }

  [[nodiscard]] double epilogue(const Kernel& kernel) const {
    const bool is_transposed = kernel.has_runtime_tile();
    const double each = (epilogue_.activation != Activation::None ? rates_.activated : 0) +
                        (epilogue_.extra_tiles * (is_transposed ? rates_.transposed_moved : rates_.moved)) +
                        (epilogue_.can_use_tma ? 0 : kDirectCycles);
    if (is_transposed)
      return rates_.transposed_tile +
             (round_up(kernel.tile_m, 32) * kernel.output_columns * (rates_.transposed_stored + each));
    const double storing = std::min(kernel.tile_m, round_up(problem_.m, 16)) * kernel.tile_n * rates_.stored;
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
