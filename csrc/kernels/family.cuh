// What the lists of kernel instances are written with. Each feature has such a list in this folder.
#pragma once

#include <array>
#include <type_traits>

#include "kernels/hopper_configs.h"
#include "kernels/multistage_configs.h"
#include "kernels/registry.h"
#include "warpgemm/kernel/hopper_kernel.cuh"
#include "warpgemm/kernel/multistage_kernel.cuh"
#include "warpgemm/warp/mma_sync_tile.cuh"

// Begins a family of kernels. The build finds this line, and compiles the body in a file of its own for each of the
// dtypes, fp16 or bf16, as `Half`; with none, it compiles it once. `table` is a Table, or a test's stand-in for one.
#define WARPGEMM_FAMILY(name, ...)             \
  template <class Half = void, class AnyTable> \
  void add_##name(AnyTable& table)

namespace warpgemm::kernels {

inline constexpr Major kK = Major::K, kMN = Major::MN;

// The fields of a description that every kind of kernel gives in the same way.
template <class Kernel>
plan::Kernel describe() {
  using Mainloop = typename Kernel::Mainloop;
  using Element = typename Mainloop::Element;
  return {.type = ElementTraits<Element>::kType,
          .results = ElementTraits<ResultOf<Element>>::kType,
          .packing = kPackingOf<Element>,
          .rounds_to_tf32 = std::is_same_v<Element, TFloat32>,
          .epilogue = Kernel::Epilogue::kName,
          .major_a = Mainloop::kMajorA,
          .major_b = Mainloop::kMajorB,
          .tile_m = Mainloop::OutputTile::kM,
          .tile_n = Mainloop::Tile::kN,
          .tile_k = Mainloop::OutputTile::kK,
          .output_columns = Mainloop::OutputTile::kN,
          .shared_bytes = Kernel::kSharedBytes,
          .can_split_in_cluster = Mainloop::kCanSplitInCluster,
          .can_split_in_workspace = Mainloop::kCanSplitInWorkspace && Kernel::Epilogue::kName == "linear",
          .sums_rows = Mainloop::kSumsRows,
          .swaps_operands = Mainloop::kSwapsOperands};
}

// Only the 16-bit linear kernels are built for every layout.
template <class Kernel>
plan::Kernel describe_hopper() {
  using Mainloop = typename Kernel::Mainloop;
  using Config = typename Mainloop::Config;
  using Element = typename Mainloop::Element;
  constexpr bool kIsSparse = kPackingOf<Element> == Packing::Sparse;
  plan::Kernel description = describe<Kernel>();
  description.loop = plan::MainLoop::Hopper;
  description.op_class = kIsSparse ? OpClass::SparseTensorOp : OpClass::TensorOp;
  description.arch = Arch::Sm90;
  description.instruction = kIsSparse ? "wgmma.sp" : "wgmma";
  description.takes_transposed_copies =
      kBytesOf<Element> != 2 || kIsPacked<Element> || Kernel::Epilogue::kName != "linear";
  description.takes_terms = Kernel::kTakesTerms;
  description.takes_stack = Kernel::kTakesStack;
  description.is_lean = !Config::kHasDirectIo;
  if (description.is_lean) description.activations = Config::kStagedActivations;
  description.can_split_in_workspace &= Kernel::kHasDirectIo;  // the workspace is fp32
  if constexpr (Mainloop::kHasRuntimeTile) {
    description.fewest_rows = Mainloop::kFewestRows;
    description.row_step = Mainloop::kRowStep;
    description.pipeline_bytes = Mainloop::kStagesBytes;
    description = description.with({.rows = description.tile_m});
  } else {
    description.cluster_m = Config::Cluster::kM;
    description.cluster_n = Config::Cluster::kN;
    description.stages = Config::kStages;
  }
  description.schedule = Config::kSchedule;
  description.rate = kIsSparse ? 4096 : 4096 / kBytesOf<Element>;
  return description;
}

template <class... Kernels>
void add_each_hopper(auto& table) {
  (table.template add<Kernels>(describe_hopper<Kernels>()), ...);
}

// One Hopper kernel for each of the `Configs`.
template <class Element, Major MajorA, Major MajorB, class Epilogue, class... Configs>
void add_hopper(auto& table) {
  add_each_hopper<kernel::PersistentHopperKernel<Configs, Element, MajorA, MajorB, Epilogue>...>(table);
}

template <class Element, Major MajorA, Major MajorB, class Epilogue, class... Configs>
void add_swapped(auto& table) {
  add_each_hopper<kernel::SwappedHopperKernel<Configs, Element, MajorA, MajorB, Epilogue>...>(table);
}

// `rate` is roughly the multiply-adds a cycle that one SM of an H100 reaches. Unless the family `has_other_layouts`,
// operands of other layouts are copied to this kernel's.
template <class Kernel>
plan::Kernel describe_multistage(int rate, bool has_other_layouts = false) {
  using Policy = typename Kernel::Mainloop::Policy;
  using Config = typename Kernel::Mainloop::Config;
  constexpr std::array kInstructionOfClass = {"fma", "mma.sync", "wmma", "mma.sp"};
  plan::Kernel description = describe<Kernel>();
  description.loop = plan::MainLoop::Multistage;
  description.op_class = Policy::kOpClass;
  description.arch = Policy::Instruction::Architecture::kFeatures.arch;
  description.instruction = kInstructionOfClass[static_cast<std::size_t>(Policy::kOpClass)];
  description.loads_unaligned = Config::kGathers;
  description.loads_words = Kernel::Mainloop::kLoadsWords;
  description.takes_transposed_copies = !has_other_layouts;
  description.stages = Config::kStages;
  description.rate = rate;
  return description;
}

template <class Policy, class Config, class Epilogue, Major MajorA = kK, Major MajorB = kK>
void add_multistage(auto& table, int rate, bool has_other_layouts = false) {
  using Kernel = kernel::SingleTileMultistageKernel<Config, Policy, MajorA, MajorB, Epilogue>;
  table.template add<Kernel>(describe_multistage<Kernel>(rate, has_other_layouts));
}

template <class Element, int M = 16, int K = 16, class Distance = Shape<1, 1>>
using MmaSync = warp::MmaSyncPolicy<arch::MmaSync<Shape<M, 8, K>, Element>, Distance>;

}  // namespace warpgemm::kernels
