// The kernels that a user's formula can be compiled into, by number. Each has room for any formula's vectors.
#pragma once

#include "warpgemm/kernel/hopper_kernel.cuh"
#include "warpgemm/kernel/multistage_kernel.cuh"
#include "warpgemm/warp/mma_sync_tile.cuh"

namespace warpgemm::kernel {

// A lean one has so large an accumulator that it serves only short formulas, whose operands TMA can move.
template <Schedule How, class TileShape, int Stages, int StagingBuffers, bool IsLean>
struct FormulaHopperConfig {
  using Tile = TileShape;
  using Cluster = Shape<IsLean ? 2 : 1, 1>;
  static constexpr Schedule kSchedule = How;
  static constexpr int kStages = Stages, kSubtileColumns = 32, kStagingBuffers = StagingBuffers;
  static constexpr auto kStagedActivations = IsLean ? epilogue::ActivationSet::Common : epilogue::ActivationSet::All;
  static constexpr bool kHasDirectIo = !IsLean;

  template <class Element, class Epilogue>
  using Kernel = PersistentHopperKernel<FormulaHopperConfig, Element, Major::K, Major::K, Epilogue>;
};

template <int Side, int Stages>
struct FormulaMultistageConfig {
  using Tile = Shape<Side, Side>;
  using WarpTile = Shape<Side / 2, Side / 2>;
  static constexpr int kStages = Stages, kMinBlocks = 2;
  static constexpr bool kGathers = false;

  template <class Element, class Epilogue>
  using Kernel = SingleTileMultistageKernel<
      FormulaMultistageConfig,
      warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Element>, Shape<1, Epilogue::kAccumulators>>, Major::K,
      Major::K, Epilogue>;
};

template <int Number>
struct FormulaConfig;

// clang-format off
// The second gives up a stage for the buffers of a formula's tile inputs.
template <> struct FormulaConfig<0> : FormulaHopperConfig<Schedule::PingPong,    Shape<128, 192>,    5, 2, true> {};
template <> struct FormulaConfig<1> : FormulaHopperConfig<Schedule::PingPong,    Shape<128, 192>,    4, 6, true> {};
template <> struct FormulaConfig<2> : FormulaHopperConfig<Schedule::Cooperative, Shape<128, 256>,    4, 3, true> {};
template <> struct FormulaConfig<3> : FormulaHopperConfig<Schedule::PingPong,    Shape<128, 128>,    5, 6, false> {};
template <> struct FormulaConfig<4> : FormulaHopperConfig<Schedule::Cooperative, Shape< 64, 128>,    8, 4, false> {};
template <> struct FormulaConfig<5> : FormulaHopperConfig<Schedule::Cooperative, Shape< 16,  64, 2>, 5, 4, false> {};
template <> struct FormulaConfig<6> : FormulaMultistageConfig<128, 3> {};
template <> struct FormulaConfig<7> : FormulaMultistageConfig<64, 4> {};
// clang-format on

template <int Number, class Element, class Epilogue>
using FormulaKernel = typename FormulaConfig<Number>::template Kernel<Element, Epilogue>;

}  // namespace warpgemm::kernel
