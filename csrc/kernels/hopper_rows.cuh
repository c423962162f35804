// Which Hopper kernels are built.
#pragma once

#include "kernels/hopper_configs.h"
#include "kernels/rows.h"
#include "warpgemm/kernel/hopper.cuh"

namespace warpgemm::kernels {

template <class Element, Major MajorA, Major MajorB, Fusion Kind, class Config>
void add_hopper_row(Rows& rows) {
  constexpr bool kIsSparse = kPackingOf<Element> == Packing::Sparse;
  rows.add<kernel::HopperGemm<Config, Element, MajorA, MajorB, Kind>>(
      {.loop = plan::MainLoop::Hopper,
       .op_class = kIsSparse ? OpClass::SparseTensorOp : OpClass::TensorOp,
       .arch = Arch::Sm90,
       .instruction = kIsSparse ? "wgmma.sp" : "wgmma",
       .type = ElementTraits<Element>::kType,
       .results = ElementTraits<ResultOf<Element>>::kType,
       .packing = kPackingOf<Element>,
       .rounds_to_tf32 = std::is_same_v<Element, TFloat32>,
       .fusion = Kind,
       .major_a = MajorA,
       .major_b = MajorB,
       .takes_transposed_copies = kBytesOf<Element> != 2 || Kind != Fusion::Linear || kIsPacked<Element>,
       .tile_m = Config::Tile::kM,
       .tile_n = Config::Tile::kN,
       .cluster_m = Config::Cluster::kM,
       .cluster_n = Config::Cluster::kN,
       .schedule = Config::kSchedule,
       .stages = Config::kStages,
       .rate = kIsSparse ? 4096 : 4096 / kBytesOf<Element>});
}

template <class Element, Major MajorA, Major MajorB, Fusion Kind, class... Configs>
void add_hopper(Rows& rows) {
  (add_hopper_row<Element, MajorA, MajorB, Kind, Configs>(rows), ...);
}

template <class Element>
void add_hopper_forward(Rows& rows) {
  // x @ W.T
  add_hopper<Element, Major::K, Major::K, Fusion::Linear, Shared128x256Pair, Shared128x224Pair, Turns128x192Pair,
             Turns128x192Deep, Turns128x128, Shared192x192, Shared128x192, Shared128x160, Shared128x96, Shared128x64,
             Shared64x96Pair, Shared64x128, Shared64x96, Shared64x64, Shared64x32, Shared16x32>(rows);
  // The same of a transposed x: rare.
  add_hopper<Element, Major::MN, Major::K, Fusion::Linear, Shared128x256Pair, Shared64x128>(rows);
}

template <class Element>
void add_hopper_backward(Rows& rows) {
  // dy @ W, and any product of two row-major matrices.
  add_hopper<Element, Major::K, Major::MN, Fusion::Linear, Shared128x256Pair, Turns128x192Pair, Turns128x192Deep,
             Turns128x128, Turns64x192, Shared128x192, Shared128x64, Shared64x128, Shared64x64, Shared64x32>(rows);
  // dy.T @ x
  add_hopper<Element, Major::MN, Major::MN, Fusion::Linear, Shared128x256Pair, Turns128x192Deep, Turns128x128,
             Shared192x192, Shared192x96, Shared128x192, Shared64x128, Shared64x64>(rows);
}

template <class Element>
void add_hopper_blocks(Rows& rows) {
  add_hopper<Element, Major::K, Major::K, Fusion::Gated, Turns128x192Pair, Turns128x128, Shared64x128, Shared64x64,
             Shared16x64>(rows);
  // Unpacking fp16 takes registers that the wide pieces need.
  using Largest = std::conditional_t<std::is_same_v<Element, BFloat16>, WideDerivative128x192, Derivative128x192>;
  add_hopper<Element, Major::K, Major::MN, Fusion::Derivative, Largest, Derivative128x128, Shared64x64>(rows);
  add_hopper<Element, Major::K, Major::MN, Fusion::GatedDerivative, Derivative128x192, Derivative128x128, Shared64x64>(
      rows);
}

template <class Element, class... Configs>
void add_hopper_linear(Rows& rows) {
  add_hopper<Element, Major::K, Major::K, Fusion::Linear, Configs...>(rows);
}

template <class Half>
void add_hopper_sparse(Rows& rows) {
  add_hopper_linear<Packed<Packing::Sparse, Half>, Sparse256x128Quad, Sparse256x128Pair, Sparse128x128Turns,
                    Sparse256x128, Packed128x128, Packed64x128, Packed64x64, Packed16x64>(rows);
}

template <class Half>
void add_hopper_integer_weights(Rows& rows) {
  add_hopper_linear<Packed<Packing::Int8, Half>, Bytes128x256Pair, Packed128x128, Packed64x128, Packed64x64,
                    Packed16x128, Packed16x64>(rows);
  add_hopper_linear<Packed<Packing::Int4, Half>, Nibbles128x256Pair, Packed128x128, Nibbles64x128, Nibbles64x64,
                    Nibbles32x128, Nibbles16x128, Nibbles16x64>(rows);
}

template <class Half>
void add_hopper_scaled(Rows& rows) {
  add_hopper_linear<Scaled<Float8E4M3, Half>, Float256x128Pair, Shared128x160, Shared128x128, Shared128x64, Shared16x64,
                    Shared16x32>(rows);
  add_hopper_linear<Scaled<Float8E5M2, Half>, Float256x128Pair, Shared128x64>(rows);
  add_hopper_linear<Scaled<std::int8_t, Half>, Scaled128x256Pair, Scaled128x128, Shared128x64, Shared64x64,
                    Shared16x32>(rows);
}

// wgmma takes these only K-major. A template, so that only the file that calls it compiles its kernels.
template <Major K = Major::K>
void add_hopper_others(Rows& rows) {
  add_hopper<TFloat32, K, K, Fusion::Linear, Shared128x256Pair, Turns128x128, Shared64x64>(rows);
  add_hopper<std::int8_t, K, K, Fusion::Linear, Shared128x256Pair, Turns128x128, Shared64x64>(rows);
}

}  // namespace warpgemm::kernels
