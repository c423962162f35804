// The shapes in which the Hopper kernel is built. kernel/hopper.cuh says what the fields mean.
#pragma once

#include "warpgemm/core/enums.h"
#include "warpgemm/core/shape.h"

namespace warpgemm::kernels {

// Moves the least data for its products: the choice for a long K.
struct Shared128x256 {
  using Tile = Shape<128, 256>;
  using Cluster = Shape<2, 1>;
  static constexpr Schedule kSchedule = Schedule::SharedTile;
  static constexpr int kStages = 4, kPieceColumns = 64, kStagingBuffers = 2;
};

// The largest tile that one warpgroup's registers hold: the choice for a short K, or a costly epilogue.
struct Turns128x192 {
  using Tile = Shape<128, 192>;
  using Cluster = Shape<1, 2>;
  static constexpr Schedule kSchedule = Schedule::TakeTurns;
  static constexpr int kStages = 4, kPieceColumns = 32, kStagingBuffers = 6;
};

// Smaller tiles fill the GPU where the output is small, or just misses a whole number of waves. They use no cluster:
// with steps this short, multicast is slower than separate reads.
template <int M, int N, int Stages>
struct Turns {
  using Tile = Shape<M, N>;
  using Cluster = Shape<1, 1>;
  static constexpr Schedule kSchedule = Schedule::TakeTurns;
  static constexpr int kStages = Stages, kPieceColumns = 64, kStagingBuffers = 2;
};

struct Turns128x128 : Turns<128, 128, 6> {};
struct Turns64x192 : Turns<64, 192, 6> {};
struct Turns64x128 : Turns<64, 128, 8> {};
struct Turns64x64 : Turns<64, 64, 12> {};

}  // namespace warpgemm::kernels
