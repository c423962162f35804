// The shapes in which the Hopper kernel is built. mainloop/hopper.cuh says what the fields mean.
#pragma once

#include "warpgemm/core/shape.h"
#include "warpgemm/epilogue/activation.h"

namespace warpgemm::kernels {

template <Schedule How, class TileShape, int Stages, int SubtileColumns, int StagingBuffers, class ClusterShape>
struct HopperConfig {
  using Tile = TileShape;
  using Cluster = ClusterShape;
  static constexpr Schedule kSchedule = How;
  static constexpr int kStages = Stages, kSubtileColumns = SubtileColumns, kStagingBuffers = StagingBuffers;
  static constexpr epilogue::ActivationSet kStagedActivations = epilogue::ActivationSet::All;
  static constexpr bool kHasDirectIo = true;
};

// Three quarters of a kernel's compile time go into its epilogue, so not every kernel has all of it.
//
// A lean kernel serves only aligned 16-bit outputs with the common activations. Each list keeps enough full kernels
// that other calls lose only a few percent, on average, from the smaller choice.
template <class Config>
struct Lean : Config {
  static constexpr epilogue::ActivationSet kStagedActivations = epilogue::ActivationSet::Common;
  static constexpr bool kHasDirectIo = false;
};

// For an MN-major A, as in a weight's gradient. An activation is rare there, and takes the slower form of the epilogue.
template <class Config>
struct Unactivated : Config {
  static constexpr epilogue::ActivationSet kStagedActivations = epilogue::ActivationSet::None;
};

// For an expert's tokens, which it reads from where they lie.
template <class Config>
struct Gathering : Config {
  static constexpr bool kGathersRows = true;
};

template <class Tile, int Stages, int SubtileColumns, int StagingBuffers, class Cluster = Shape<1, 1>>
using Cooperative = HopperConfig<Schedule::Cooperative, Tile, Stages, SubtileColumns, StagingBuffers, Cluster>;

template <class Tile, int Stages, int SubtileColumns, int StagingBuffers, class Cluster = Shape<1, 1>>
using PingPong = HopperConfig<Schedule::PingPong, Tile, Stages, SubtileColumns, StagingBuffers, Cluster>;

// With the tokens along wgmma's N, from `FewestRows` to the Tile's M. These kernels are all lean.
template <Schedule How, class TileShape, int FewestRows, int PipelineKiB, int StagingBuffers>
struct SwappedConfig {
  using Tile = TileShape;
  static constexpr Schedule kSchedule = How;
  static constexpr int kFewestRows = FewestRows, kPipelineBytes = PipelineKiB * 1024;
  static constexpr int kSubtileColumns = 32, kStagingBuffers = StagingBuffers;
  static constexpr epilogue::ActivationSet kStagedActivations = epilogue::ActivationSet::Common;
  static constexpr bool kHasDirectIo = false;
};

// clang-format off
// For any number of rows. Each is named for its rows of the weight. A block of three consumers starts with 128 registers
// a thread, and ptxas takes no wgmma whose accumulator does not fit those.
struct Swapped64          : SwappedConfig<Schedule::Cooperative, Shape<256,  64>, 16, 208, 4> {};
struct Swapped128         : SwappedConfig<Schedule::Cooperative, Shape<256, 128>, 16, 201, 3> {};
struct Swapped192         : SwappedConfig<Schedule::Cooperative, Shape<192, 192>, 48, 201, 2> {};
struct Swapped128PingPong : SwappedConfig<Schedule::PingPong,    Shape<192, 128>, 64, 201, 3> {};
struct SwappedBackward    : SwappedConfig<Schedule::PingPong,    Shape<160, 128>, 64, 161, 8> {};

// For many waves and a long K, this moves the least data for its products.
struct Cooperative128x256Cluster2 : Cooperative<Shape<128, 256>, 4, 64, 2, Shape<2, 1>> {};

// For many waves and a short K, or a costly epilogue. 128 x 192 is the most that one warpgroup's registers hold.
struct PingPong128x192Cluster2 : PingPong<Shape<128, 192>, 5, 32, 3, Shape<2, 1>> {};
struct PingPong128x128         : PingPong<Shape<128, 128>, 6, 64, 2> {};

// For many waves, where a tile must have 128 columns: it holds whole heads of attention.
struct Cooperative256x128Cluster2 : Cooperative<Shape<256, 128>, 4, 64, 2, Shape<1, 2>> {};
struct PingPong128x128Cluster2    : PingPong   <Shape<128, 128>, 6, 64, 2, Shape<2, 1>> {};

// For one wave, which one of these widths will fill. Without a cluster a kernel starts sooner, and can split K.
struct Cooperative192x192 : Cooperative<Shape<192, 192>,  4, 32, 2> {};
struct Cooperative192x96  : Cooperative<Shape<192,  96>,  5, 32, 3> {};
struct Cooperative128x192 : Cooperative<Shape<128, 192>,  5, 32, 3> {};
struct Cooperative128x160 : Cooperative<Shape<128, 160>,  5, 32, 5> {};
struct Cooperative128x128 : Cooperative<Shape<128, 128>,  6, 64, 2> {};
struct Cooperative128x96  : Cooperative<Shape<128,  96>,  7, 32, 3> {};
struct Cooperative128x64  : Cooperative<Shape<128,  64>,  8, 64, 2> {};
struct Cooperative64x128  : Cooperative<Shape< 64, 128>,  8, 64, 2> {};
struct Cooperative64x96   : Cooperative<Shape< 64,  96>, 10, 32, 3> {};
struct Cooperative64x64   : Cooperative<Shape< 64,  64>, 12, 32, 4> {};

// For few rows, where the time goes into streaming the weight. A k-tile takes 190 cycles however small it is, so
// theirs have twice the K.
struct Cooperative64x32 : Cooperative<Shape<64, 32, 2>, 8, 32, 2> {};
struct Cooperative16x64 : Cooperative<Shape<16, 64, 2>, 5, 32, 2> {};
struct Cooperative16x32 : Cooperative<Shape<16, 32, 2>, 8, 32, 2> {};

// An activation's backward pass loads and stores at once, and needs more buffers. Wide subtiles are faster, where
// registers allow them.
struct Backward128x192Wide : PingPong<Shape<128, 192>, 4, 64, 4, Shape<1, 2>> {};
struct Backward128x192     : PingPong<Shape<128, 192>, 4, 32, 8, Shape<1, 2>> {};
struct Backward128x128     : PingPong<Shape<128, 128>, 5, 64, 4> {};

// For the loss and for gates. Their epilogues are long, and their vectors take shared memory from the staging buffers.
struct Deep128x192 : PingPong<Shape<128, 192>, 5, 32, 2, Shape<2, 1>> {};

// For groups of rows, of which a cluster along M would waste twice as many. Their widths are powers of two:
// a tile that TMA must fill with zeros is slow, and puts the blocks that share an expert out of step.
struct Cooperative128x256Across : Cooperative<Shape<128, 256>, 4, 64, 2, Shape<1, 2>> {};
struct Cooperative128x256Alone  : Cooperative<Shape<128, 256>, 4, 64, 2> {};
struct PingPong128x128Across    : PingPong   <Shape<128, 128>, 6, 64, 2, Shape<1, 2>> {};
struct Backward128x128Across    : PingPong   <Shape<128, 128>, 5, 32, 6, Shape<1, 2>> {};

// A packed weight's rows are wgmma's 64, so here it is N that divides among the warpgroups, and M that can be 16.
// Clusters of four read the least from L2, but leave some SMs idle: they win where that costs no further wave.
struct Sparse256x128Cluster4 : Cooperative<Shape<256, 128>,    5, 32, 2, Shape<1, 4>> {};
struct Sparse256x128Cluster2 : Cooperative<Shape<256, 128>,    5, 32, 2, Shape<1, 2>> {};
struct Sparse128x128PingPong : PingPong   <Shape<128, 128>,    8, 32, 3, Shape<1, 2>> {};
struct Sparse256x128         : Cooperative<Shape<256, 128>,    5, 32, 2> {};
struct Packed128x128         : Cooperative<Shape<128, 128, 2>, 4, 32, 3> {};
struct Packed64x128          : Cooperative<Shape< 64, 128, 2>, 6, 32, 2> {};
struct Packed64x64           : Cooperative<Shape< 64,  64, 2>, 8, 32, 2> {};
struct Packed16x128          : Cooperative<Shape< 16, 128, 2>, 8, 16, 2> {};
struct Packed16x64           : Cooperative<Shape< 16,  64, 2>, 8, 16, 2> {};

// Integers are unpacked once for each tile along M. A k-tile of int4 is a whole number of groups, and where there is
// room, 128 bytes of each row.
struct Int8Weight128x256Cluster2 : Cooperative<Shape<128, 256>,    6, 32, 2, Shape<1, 2>> {};
struct Int4Weight128x256Cluster2 : Cooperative<Shape<128, 256, 2>, 4, 32, 2, Shape<1, 2>> {};
struct Int8Groups128x128         : Cooperative<Shape<128, 128, 2>, 4, 32, 2> {};
struct Int4Weight64x128          : Cooperative<Shape< 64, 128, 4>, 4, 32, 2> {};
struct Int4Weight64x64           : Cooperative<Shape< 64,  64, 2>, 4, 32, 2> {};
struct Int4Weight32x128          : Cooperative<Shape< 32, 128, 4>, 5, 32, 2> {};
struct Int4Weight16x128          : Cooperative<Shape< 16, 128, 4>, 7, 16, 2> {};
struct Int4Weight16x64           : Cooperative<Shape< 16,  64, 4>, 5, 16, 2> {};

// Scales take shared memory from the staging buffers, and fp8 needs registers for a fragment of partial results.
struct Scaled256x128Cluster2 : Cooperative<Shape<256, 128>, 4, 32, 3, Shape<1, 2>> {};
struct Scaled128x256Cluster2 : Cooperative<Shape<128, 256>, 4, 32, 3, Shape<2, 1>> {};
struct Scaled128x128PingPong : PingPong   <Shape<128, 128>, 6, 32, 3> {};

// For scales in blocks, which take room in every stage. A tile's columns lie within one block of the weight.
struct Blocks192x128Cluster2 : Cooperative<Shape<192, 128>, 4, 32, 3, Shape<1, 2>> {};
struct Blocks128x128         : Cooperative<Shape<128, 128>, 6, 32, 3> {};
struct Blocks128x64          : Cooperative<Shape<128,  64>, 8, 32, 2> {};
// clang-format on

}  // namespace warpgemm::kernels
