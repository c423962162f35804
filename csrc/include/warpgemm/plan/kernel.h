// What the planner knows of a compiled kernel, and of the epilogue of a call.
#pragma once

#include <cstdint>
#include <string_view>

#include "warpgemm/core/problem.h"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::plan {

enum class MainLoop : std::uint8_t {
  Multistage,  // SIMT, WMMA and mma.sync: runs on its architecture and every later one
  Hopper,      // wgmma: runs only as sm_90a machine code
  DotProduct,  // for thin outputs: runs everywhere
};

struct Kernel {
  MainLoop loop;
  OpClass op_class;
  Arch arch;
  std::string_view instruction;
  DataType type, results;
  Packing packing = Packing::None;
  bool rounds_to_tf32 = false;
  std::string_view epilogue;  // its kName
  bool is_lean = false;       // it serves only the calls whose epilogue can use TMA, and has one of its `activations`
  epilogue::ActivationSet activations = epilogue::ActivationSet::All;
  Major major_a, major_b;
  bool loads_unaligned = false;          // reads operands of any strides, whatever the majors say
  bool loads_words = false;              // reads operands whose rows are aligned only to kWordBytes
  bool takes_transposed_copies = false;  // built for one layout alone, so other operands are copied to that
  int tile_m, tile_n, tile_k;
  int output_columns;  // of a tile: tile_n over the number of accumulators
  int cluster_m = 1, cluster_n = 1;
  Schedule schedule = Schedule::Cooperative;
  int stages;
  int rate;  // multiply-adds a cycle on one SM
  int shared_bytes;
  bool can_split_in_cluster, can_split_in_workspace, sums_rows;

  bool has_limits = false;             // it serves the problems that have limits, and no others
  Grouping grouping = Grouping::None;  // likewise
  bool gathers = false;                // likewise, for the problems that gather the rows of a
  bool takes_terms = false;            // reads Problem::terms, which are never realigned for it
  bool takes_stack = false;            // likewise for Problem::stack
  bool swaps_operands = false;         // so that tile_n runs along the instruction's M

  // Unless these are zero, its tile_m can be any multiple of `row_step` from `fewest_rows` on, in any cluster.
  int fewest_rows = 0, row_step = 0, pipeline_bytes = 0;

  [[nodiscard]] int cluster_size() const { return cluster_m * cluster_n; }
  [[nodiscard]] bool has_runtime_tile() const { return row_step > 0; }

  [[nodiscard]] bool takes(RuntimeTile tile) const {
    return has_runtime_tile() && tile.is_among(fewest_rows, tile_m, row_step);
  }

  // The kernel as it runs with that tile.
  [[nodiscard]] Kernel with(RuntimeTile tile) const {
    Kernel chosen = *this;
    if (!has_runtime_tile()) return chosen;
    chosen.tile_m = tile.rows;
    chosen.cluster_m = tile.cluster_m;
    chosen.cluster_n = tile.cluster_n;
    chosen.stages = tile.stages(pipeline_bytes, major_a, tile_n);
    return chosen;
  }
};

struct EpilogueSummary {
  std::string_view name;
  DataType results;
  int accumulators = 1;
  int extra_tiles = 0;  // the matrices of the output's shape that it reads or writes, besides one output
  Activation activation = Activation::None;
  bool can_use_tma = true;
  bool only_scales = false;  // and stores: it has no other operand, and no activation

  bool operator==(const EpilogueSummary&) const = default;

  template <epilogue::Epilogue Epilogue>
  static EpilogueSummary of(const Epilogue& epilogue, Extent output, DataType results) {
    EpilogueSummary summary{.name = Epilogue::kName, .results = results, .accumulators = Epilogue::kAccumulators};
    int tiles = 0;
    Epilogue::Operands::for_each(epilogue, [&](const auto& operand) { tiles += operand.kIsTile && operand ? 1 : 0; });
    if constexpr (requires { epilogue.whole_tiles(); }) tiles = epilogue.whole_tiles();
    summary.extra_tiles = tiles > 1 ? tiles - 1 : 0;
    summary.activation = epilogue::activation_of(epilogue);
    summary.can_use_tma = epilogue::can_use_tma(epilogue, output, results);
    if constexpr (requires { epilogue.only_scales(); }) summary.only_scales = epilogue.only_scales();
    return summary;
  }
};

}  // namespace warpgemm::plan
