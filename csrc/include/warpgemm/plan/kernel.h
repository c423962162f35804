// What the planner knows of a compiled kernel, and of the epilogue of a call.
#pragma once

#include <cstdint>
#include <string_view>

#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::plan {

enum class MainLoop : std::uint8_t {
  Multistage,  // SIMT, WMMA and mma.sync: runs on its architecture and every later one
  Hopper,      // wgmma: runs only as sm_90a machine code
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
  bool is_lean = false;       // it serves only the calls that EpilogueSummary::is_common
  Major major_a, major_b;
  bool loads_unaligned = false;          // reads operands of any strides, whatever the majors say
  bool takes_transposed_copies = false;  // built for one layout alone, so other operands are copied to that
  int tile_m, tile_n, tile_k;
  int output_columns;  // of a tile: tile_n over the number of accumulators
  int cluster_m = 1, cluster_n = 1;
  Schedule schedule = Schedule::Cooperative;
  int stages;
  int rate;  // multiply-adds a cycle on one SM
  int shared_bytes;
  bool can_split_in_cluster, can_split_in_workspace, sums_rows;

  [[nodiscard]] int cluster_size() const { return cluster_m * cluster_n; }
};

struct EpilogueSummary {
  std::string_view name;
  DataType results;
  int accumulators = 1;
  int extra_tiles = 0;  // the matrices of the output's shape that it reads or writes, besides one output
  bool is_activated = false;
  bool is_common = true;          // TMA can move its operands, and its activation is one of ActivationSet::Common
  bool is_linear_in_acc = false;  // it only scales and stores, so that it can be applied to each part of a split K

  bool operator==(const EpilogueSummary&) const = default;

  template <epilogue::Epilogue Epilogue>
  static EpilogueSummary of(const Epilogue& epilogue, Extent output, DataType results) {
    EpilogueSummary summary{.name = Epilogue::kName, .results = results, .accumulators = Epilogue::kAccumulators};
    int tiles = 0, others = 0;
    Epilogue::Operands::for_each(epilogue,
                                 [&](const auto& operand) { (operand.kIsTile ? tiles : others) += operand ? 1 : 0; });
    summary.extra_tiles = tiles > 1 ? tiles - 1 : 0;
    const Activation activation = epilogue::activation_of(epilogue);
    summary.is_activated = activation != Activation::None;
    summary.is_common =
        epilogue::can_use_tma(epilogue, output, results) && contains(epilogue::ActivationSet::Common, activation);
    if constexpr (requires { epilogue.is_affine(); }) summary.is_linear_in_acc = epilogue.is_affine() && others == 0;
    return summary;
  }
};

}  // namespace warpgemm::plan
