// The shapes in which the Hopper kernel is built. kernel/hopper_block.cuh says what the fields mean.
#pragma once

#include "warpgemm/core/enums.h"
#include "warpgemm/core/shape.h"

namespace warpgemm::kernels {

template <Schedule How, class TileShape, int Stages, int PieceColumns, int StagingBuffers, class ClusterShape>
struct Hopper {
  using Tile = TileShape;
  using Cluster = ClusterShape;
  static constexpr Schedule kSchedule = How;
  static constexpr int kStages = Stages, kPieceColumns = PieceColumns, kStagingBuffers = StagingBuffers;
};

template <class Tile, int Stages, int PieceColumns, int StagingBuffers, class Cluster = Shape<1, 1>>
using Shared = Hopper<Schedule::SharedTile, Tile, Stages, PieceColumns, StagingBuffers, Cluster>;

template <class Tile, int Stages, int PieceColumns, int StagingBuffers, class Cluster = Shape<1, 1>>
using Turns = Hopper<Schedule::TakeTurns, Tile, Stages, PieceColumns, StagingBuffers, Cluster>;

// clang-format off
// For many waves and a long K, these move the least data for their products.
struct Shared128x256Pair : Shared<Shape<128, 256>, 4, 64, 2, Shape<2, 1>> {};
struct Shared128x224Pair : Shared<Shape<128, 224>, 4, 32, 6, Shape<2, 1>> {};

// For many waves and a short K, or a costly epilogue. 128 x 192 is the most that one warpgroup's registers hold.
// The deep form spends on a fifth stage what the other spends on staging.
struct Turns128x192Pair : Turns<Shape<128, 192>, 4, 32, 6, Shape<1, 2>> {};
struct Turns128x192Deep : Turns<Shape<128, 192>, 5, 32, 3, Shape<2, 1>> {};
struct Turns128x128     : Turns<Shape<128, 128>, 6, 64, 2> {};
struct Turns64x192      : Turns<Shape< 64, 192>, 6, 64, 2> {};

// For one wave, which some width fills. Without a cluster a kernel starts sooner, and can split K.
struct Shared192x192 : Shared<Shape<192, 192>,  4, 32, 2> {};
struct Shared192x96  : Shared<Shape<192,  96>,  5, 32, 3> {};
struct Shared128x192 : Shared<Shape<128, 192>,  5, 32, 3> {};
struct Shared128x160 : Shared<Shape<128, 160>,  5, 32, 5> {};
struct Shared128x128 : Shared<Shape<128, 128>,  6, 64, 2> {};
struct Shared128x96  : Shared<Shape<128,  96>,  7, 32, 3> {};
struct Shared128x64  : Shared<Shape<128,  64>,  8, 64, 2> {};
struct Shared64x128  : Shared<Shape< 64, 128>,  8, 64, 2> {};
struct Shared64x96   : Shared<Shape< 64,  96>, 10, 32, 3> {};
struct Shared64x64   : Shared<Shape< 64,  64>, 12, 32, 4> {};

// For one wave of a narrow output, whose small tiles would be bound by L2 without a pair to share A.
struct Shared64x96Pair : Shared<Shape<64, 96, 2>, 5, 32, 3, Shape<1, 2>> {};

// For few rows: they stream the weight. A step takes 190 cycles however small it is, so theirs are twice as deep.
struct Shared64x32 : Shared<Shape<64, 32, 2>, 8, 32, 2> {};
struct Shared16x64 : Shared<Shape<16, 64, 2>, 5, 32, 2> {};
struct Shared16x32 : Shared<Shape<16, 32, 2>, 8, 32, 2> {};

// A derivative loads and stores at once, and needs more buffers. Wide pieces are faster, where registers allow them.
struct WideDerivative128x192 : Turns<Shape<128, 192>, 4, 64, 4, Shape<1, 2>> {};
struct Derivative128x192     : Turns<Shape<128, 192>, 4, 32, 8, Shape<1, 2>> {};
struct Derivative128x128     : Turns<Shape<128, 128>, 5, 64, 4> {};

// A packed weight's rows are wgmma's 64, so here it is N that divides among the warpgroups, and M that can be 16.
// Clusters of four read the least from L2, but leave some SMs idle: they win where that costs no further wave.
struct Sparse256x128Quad : Shared<Shape<256, 128>,    5, 32, 2, Shape<1, 4>> {};
struct Sparse256x128Pair : Shared<Shape<256, 128>,    5, 32, 2, Shape<1, 2>> {};
struct Sparse128x128Turns : Turns<Shape<128, 128>,    8, 32, 3, Shape<1, 2>> {};
struct Sparse256x128     : Shared<Shape<256, 128>,    5, 32, 2> {};
struct Packed128x128     : Shared<Shape<128, 128, 2>, 4, 32, 3> {};
struct Packed64x128      : Shared<Shape< 64, 128, 2>, 6, 32, 2> {};
struct Packed64x64       : Shared<Shape< 64,  64, 2>, 8, 32, 2> {};
struct Packed16x128      : Shared<Shape< 16, 128, 2>, 8, 16, 2> {};
struct Packed16x64       : Shared<Shape< 16,  64, 2>, 8, 16, 2> {};

// Integers are unpacked once for each tile along M. A step of int4 is a whole number of groups, and where there is room,
// 128 bytes of each row.
struct Bytes128x256Pair   : Shared<Shape<128, 256>,    6, 32, 2, Shape<1, 2>> {};
struct Nibbles128x256Pair : Shared<Shape<128, 256, 2>, 4, 32, 2, Shape<1, 2>> {};
struct Nibbles64x128      : Shared<Shape< 64, 128, 4>, 4, 32, 2> {};
struct Nibbles64x64       : Shared<Shape< 64,  64, 2>, 4, 32, 2> {};
struct Nibbles32x128      : Shared<Shape< 32, 128, 4>, 5, 32, 2> {};
struct Nibbles16x128      : Shared<Shape< 16, 128, 4>, 7, 16, 2> {};
struct Nibbles16x64       : Shared<Shape< 16,  64, 4>, 5, 16, 2> {};

// Scales take shared memory from the staging, and fp8 needs registers for a strip of partial sums.
struct Float256x128Pair  : Shared<Shape<256, 128>, 4, 32, 3, Shape<1, 2>> {};
struct Scaled128x256Pair : Shared<Shape<128, 256>, 4, 32, 3, Shape<2, 1>> {};
struct Scaled128x128     : Turns<Shape<128, 128>,  6, 32, 3> {};
// clang-format on

}  // namespace warpgemm::kernels
