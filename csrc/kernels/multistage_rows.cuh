// Which mma.sync kernels are built, for each 16-bit type. kernel/multistage.cuh says what a configuration's fields
// mean; `Distance` goes to the warp policy.
#pragma once

#include "kernels/rows.h"
#include "warpgemm/kernel/multistage.cuh"

namespace warpgemm::kernels {

// 96 KiB, to fit the 99 of Sm86, Sm89 and Sm120.
struct Multistage128x128 {
  using Tile = Shape<128, 128, 64>;
  using WarpTile = Shape<64, 64>;
  using Distance = Shape<1, 1>;
  static constexpr int kStages = 3;
  static constexpr bool kGathers = false;
};

struct Multistage64x64 {
  using Tile = Shape<64, 64, 64>;
  using WarpTile = Shape<32, 32>;
  using Distance = Shape<2, 1>;
  static constexpr int kStages = 4;
  static constexpr bool kGathers = false;
};

// For small unaligned problems, where a realigning copy would cost more than it saves. Its loads are synchronous, so
// more stages would not help.
struct Gather64x64 {
  using Tile = Shape<64, 64, 64>;
  using WarpTile = Shape<16, 32>;
  using Distance = Shape<1, 2>;
  static constexpr int kStages = 2;
  static constexpr bool kGathers = true;
};

template <class Element, class Config, Major MajorA, Major MajorB>
void add_multistage_row(Rows& rows) {
  using Policy = warp::MmaSyncPolicy<arch::MmaSync<Shape<16, 8, 16>, Element>, typename Config::Distance>;
  using Kernel = kernel::MultistageGemm<Config, Policy, MajorA, MajorB>;
  rows.add<Kernel>({.loop = plan::MainLoop::Multistage,
                    .op_class = OpClass::TensorOp,
                    .arch = Arch::Sm80,
                    .instruction = "mma.sync",
                    .type = ElementTraits<Element>::kType,
                    .major_a = MajorA,
                    .major_b = MajorB,
                    .gathers = Config::kGathers,
                    .tile_m = Config::Tile::kM,
                    .tile_n = Config::Tile::kN,
                    .tile_k = Config::Tile::kK,
                    .stages = Config::kStages});
}

template <class Element, class Config>
void add_every_layout(Rows& rows) {
  add_multistage_row<Element, Config, Major::K, Major::K>(rows);
  add_multistage_row<Element, Config, Major::K, Major::MN>(rows);
  add_multistage_row<Element, Config, Major::MN, Major::MN>(rows);
  add_multistage_row<Element, Config, Major::MN, Major::K>(rows);
}

template <class Element>
void add_multistage(Rows& rows) {
  add_every_layout<Element, Multistage128x128>(rows);
  add_every_layout<Element, Multistage64x64>(rows);
  add_multistage_row<Element, Gather64x64, Major::K, Major::K>(rows);
}

}  // namespace warpgemm::kernels
