// Which Hopper kernels are built, for each 16-bit type.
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
                                                                   .major_a = MajorA,
                                                                   .major_b = MajorB,
                                                                   .tile_m = Configs::Tile::kM,
                                                                   .tile_n = Configs::Tile::kN,
                                                                   .tile_k = Configs::Tile::kK,
                                                                   .cluster_m = Configs::Cluster::kM,
                                                                   .cluster_n = Configs::Cluster::kN,
                                                                   .schedule = Configs::kSchedule,
                                                                   .stages = Configs::kStages}),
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

}  // namespace warpgemm::kernels
