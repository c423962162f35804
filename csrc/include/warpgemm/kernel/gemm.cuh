// Public: a product of K-major 16-bit operands with an epilogue of the user's own. docs/cpp.md describes it.
//
// Each has `launch(problem, epilogue, queue)`. The tiles leave room for any epilogue, and may change between releases.
#pragma once

#include "warpgemm/kernel/hopper_kernel.cuh"
#include "warpgemm/kernel/multistage_kernel.cuh"
#include "warpgemm/warp/mma_sync_tile.cuh"

namespace warpgemm::kernel {

struct Sm80Config {
  using Tile = Shape<128, 128>;
  using WarpTile = Shape<32, 64>;
  static constexpr int kStages = 3, kMinBlocks = 1;
  static constexpr bool kGathers = false;
};

struct Sm90Config {
  using Tile = Shape<128, 128>;
  using Cluster = Shape<1, 1>;
  static constexpr Schedule kSchedule = Schedule::PingPong;
  static constexpr int kStages = 5, kSubtileColumns = 32, kStagingBuffers = 6;
  static constexpr epilogue::ActivationSet kStagedActivations = epilogue::ActivationSet::All;
  static constexpr bool kHasDirectIo = true;
};

// With mma.sync, on Sm80 and every later GPU.
template <class Element, epilogue::Epilogue Epilogue>
using Sm80Gemm = SingleTileMultistageKernel<Sm80Config, warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Element>>,
                                            Major::K, Major::K, Epilogue>;

// With wgmma and TMA. It must be compiled for sm_90a.
template <class Element, epilogue::Epilogue Epilogue>
using Sm90Gemm = PersistentHopperKernel<Sm90Config, Element, Major::K, Major::K, Epilogue>;

}  // namespace warpgemm::kernel
