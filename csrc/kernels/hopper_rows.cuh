// Which Hopper kernels are built.
#pragma once

#include "kernels/hopper_configs.h"
#include "kernels/rows.h"
#include "warpgemm/kernel/hopper.cuh"

namespace warpgemm::kernels {

template <class Element, Major MajorA, Major MajorB, class... Configs>
void add_hopper(Rows& rows) {
  (rows.add<kernel::HopperGemm<Configs, Element, MajorA, MajorB>>({.loop = plan::MainLoop::Hopper,
                                                                   .op_class = OpClass::TensorOp,
                                                                   .arch = Arch::Sm90,
                                                                   .instruction = "wgmma",
                                                                   .type = ElementTraits<Element>::kType,
                                                                   .rounds_to_tf32 = std::is_same_v<Element, TFloat32>,
                                                                   .major_a = MajorA,
                                                                   .major_b = MajorB,
                                                                   .takes_transposed_copies = kBytesOf<Element> != 2,
                                                                   .tile_m = Configs::Tile::kM,
                                                                   .tile_n = Configs::Tile::kN,

                                                                   .cluster_m = Configs::Cluster::kM,
                                                                   .cluster_n = Configs::Cluster::kN,
                                                                   .schedule = Configs::kSchedule,
                                                                   .stages = Configs::kStages,
                                                                   .rate = 4096 / kBytesOf<Element>}),
   ...);
}

template <class Element, Major MajorA, Major MajorB>
void add_every_tile(Rows& rows) {
  add_hopper<Element, MajorA, MajorB, Shared128x256, Turns128x192, Turns128x128, Turns64x192, Turns64x128, Turns64x64>(
      rows);
}

template <class Element>
void add_hopper_forward(Rows& rows) {
  add_every_tile<Element, Major::K, Major::K>(rows);                           // x @ W.T
  add_hopper<Element, Major::MN, Major::K, Shared128x256, Turns64x128>(rows);  // the same of a transposed x: rare
}

template <class Element>
void add_hopper_backward(Rows& rows) {
  add_every_tile<Element, Major::K, Major::MN>(rows);   // dy @ W, and any product of two row-major matrices
  add_every_tile<Element, Major::MN, Major::MN>(rows);  // dy.T @ x
}

// wgmma takes these only K-major. A template, so that only the file that calls it compiles its kernels.
template <Major K = Major::K>
void add_hopper_others(Rows& rows) {
  add_hopper<TFloat32, K, K, Shared128x256, Turns128x128, Turns64x64>(rows);
  add_hopper<std::int8_t, K, K, Shared128x256, Turns128x128, Turns64x64>(rows);
}

}  // namespace warpgemm::kernels
