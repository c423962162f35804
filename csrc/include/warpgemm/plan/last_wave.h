// Gives a product's last wave a launch of its own, where its tiles would leave most SMs idle. The first launch computes
// whole waves. The second has its own plan, which spreads the rest over the GPU by split-K or in smaller tiles.
//
//   one launch     [ wave 1 ][ wave 2 ][ 3  idle ]
//   two launches   [ wave 1 ][ wave 2 ][ 3 ]
//
// Unlike stream-K, this needs no counters in global memory, and it serves every main loop and epilogue.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "warpgemm/plan/planner.h"

namespace warpgemm::plan {

struct Launches {
  Plan first;
  Plan last_wave;  // without a kernel if `first` computes the whole output
  Position cut{};  // where the last wave's part begins: a row or a column, the other being zero

  [[nodiscard]] double cycles() const { return first.cycles + last_wave.cycles; }
  [[nodiscard]] Problem first_part(const Problem& whole) const {
    return whole.part({}, cut.row > 0 ? cut.row : whole.m, cut.column > 0 ? cut.column : whole.n);
  }
  [[nodiscard]] Problem last_part(const Problem& whole) const {
    return whole.part(cut, whole.m - cut.row, whole.n - cut.column);
  }
};

// Of the cuts after some plan's whole waves, the one that promises most: along the rows, and along the columns.
inline std::array<Position, 2> promising_cuts(const Problem& problem, const EpilogueSummary& epilogue,
                                              const Machine& machine, const Request& request, const Plan& whole) {
  constexpr double kLastWaveSlowdown = 1.3;  // a rough figure, since the cuts that it selects are then planned in full
  std::array<Position, 2> cuts{};
  std::array lowest{whole.cycles, whole.cycles};
  each_plan(problem, epilogue, machine, request, [&](const Plan& plan) {
    if (plan.kernel->loop != whole.kernel->loop || plan.split_k.parts() > 1) return;
    const Kernel kernel = plan.instance();
    const int slots = arch::sms_in_clusters(machine.device.sm_count, kernel.cluster_size()) / kernel.cluster_size();
    const std::array sizes{problem.m, problem.n};
    const std::array sides{kernel.tile_m * kernel.cluster_m, kernel.output_columns * kernel.cluster_n};
    const std::array<std::int64_t, 2> tiles{ceil_div(sizes[0], sides[0]), ceil_div(sizes[1], sides[1])};
    const std::int64_t whole_waves = tiles[0] * tiles[1] / std::max(slots, 1);
    const double wave = plan.cycles / static_cast<double>(whole_waves + 1);
    for (std::size_t side = 0; side < 2; ++side) {
      const std::int64_t cut = whole_waves * slots / tiles.at(1 - side) * sides.at(side);
      if (cut == 0 || cut >= sizes.at(side) || (side == 1 && cut % epilogue::kReducedColumns != 0)) continue;
      const double rest = static_cast<double>((sizes.at(side) - cut) * tiles.at(1 - side)) / sides.at(side) / slots;
      const double cycles = wave * (static_cast<double>(whole_waves) + (kLastWaveSlowdown * rest));
      if (cycles >= lowest.at(side)) continue;
      lowest.at(side) = cycles;
      (side == 0 ? cuts[0].row : cuts[1].column) = static_cast<int>(cut);
    }
  });
  return cuts;
}

// The estimates are good to a few percent, so two launches must promise more than that. A short product is not worth
// the host's time for the further plans, and an operand that is copied would be copied twice.
inline Launches choose_launches(const Problem& problem, const EpilogueSummary& epilogue, const Machine& machine,
                                const Request& request = {}) {
  constexpr double kLeastGain = 1.06, kFewestCycles = 40000;
  const Plan whole = choose(problem, epilogue, machine, request);
  Launches best{.first = whole};
  if (whole.kernel == nullptr || whole.kernel->loop != MainLoop::Hopper || whole.cycles < kFewestCycles) return best;
  if (problem.batch != 1 || problem.packing != Packing::None || problem.has_limits() || request.split_k) return best;
  if (problem.stack || problem.groups || std::ranges::find(whole.realigns, true) != whole.realigns.end()) return best;

  for (const Position cut : promising_cuts(problem, epilogue, machine, request, whole)) {
    if (cut.row == 0 && cut.column == 0) continue;
    Launches two{.cut = cut};
    two.first = choose(two.first_part(problem), epilogue, machine, request);
    two.last_wave = choose(two.last_part(problem), epilogue, machine, request);
    const bool can_run = two.first.kernel != nullptr && two.last_wave.kernel != nullptr;
    if (can_run && two.cycles() < std::min(best.cycles(), whole.cycles / kLeastGain)) best = two;
  }
  return best;
}

}  // namespace warpgemm::plan
