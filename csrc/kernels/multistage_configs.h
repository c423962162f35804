// The shapes in which the multistage kernel is built. mainloop/multistage.cuh says what the fields mean.
#pragma once

#include "warpgemm/core/shape.h"

namespace warpgemm::kernels {

template <class BlockShape, class WarpShape, int Stages, int MinBlocks>
struct MultistageConfig {
  using Tile = BlockShape;
  using WarpTile = WarpShape;
  static constexpr int kStages = Stages, kMinBlocks = MinBlocks;
  static constexpr bool kGathers = false;
};

// For tensor cores. Three stages of 128 x 128 fit the 99 KiB of Sm86, Sm89 and Sm120, and two the 64 of Sm75.
template <int Stages>
struct Large : MultistageConfig<Shape<128, 128>, Shape<64, 64>, Stages, 2> {};

// Streams the weight: narrow tiles spread it over every SM, and many stages keep enough of it on its way.
struct FewRows : MultistageConfig<Shape<16, 32>, Shape<16, 16>, 8, 2> {};

// For the 163 KiB of Sm80, and more.
template <int Stages>
struct Huge : MultistageConfig<Shape<256, 128>, Shape<64, 64>, Stages, 1> {};

// The same area in 99 KiB, where Large would leave an SM with only four warps.
struct Wide : MultistageConfig<Shape<128, 256>, Shape<64, 64>, 2, 1> {};

// Two stages of this fit every architecture.
template <int Stages>
struct Small : MultistageConfig<Shape<64, 64>, Shape<32, 32>, Stages, 2> {};

// For a packed weight's fragments, or a grouped scheduler, which take more registers.
struct LargeInEightWarps : MultistageConfig<Shape<128, 128>, Shape<64, 32>, 3, 1> {};

struct LargeSimt : MultistageConfig<Shape<128, 128>, Shape<64, 32>, 2, 1> {};

// fp64's accumulators take two registers each.
struct SmallSimtDouble : MultistageConfig<Shape<64, 64>, Shape<32, 16>, 2, 1> {};

// For the weight gradient of a narrow layer whose widths are even but not multiples of 8. It is bound by memory, so
// realigning copies would make it three times as long.
struct WordAligned : MultistageConfig<Shape<128, 128>, Shape<64, 32>, 5, 1> {
  static constexpr bool kLoadsWords = true;
};

// For small unaligned problems, where a realigning copy would cost more than it saves. Its loads are synchronous, so
// more stages would not help.
struct Unaligned : MultistageConfig<Shape<64, 64>, Shape<16, 32>, 2, 1> {
  static constexpr bool kGathers = true;
};

}  // namespace warpgemm::kernels
