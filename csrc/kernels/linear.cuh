// The kernels of dense products with the linear epilogue.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/linear.h"
#include "warpgemm/kernel/dot_product_kernel.cuh"
#include "warpgemm/warp/simt_tile.cuh"
#include "warpgemm/warp/wmma_tile.cuh"

namespace warpgemm::kernels {

using Linear = epilogue::Linear<>;

WARPGEMM_FAMILY(forward, fp16, bf16) {
  // x @ W.T
  add_hopper<Half, kK, kK, Linear, Lean<Cooperative128x256Cluster2>, PingPong128x192Cluster2, PingPong128x128,
             Cooperative128x96, Cooperative128x64, Lean<Cooperative64x96>, Cooperative64x64, Cooperative64x32,
             Cooperative16x32>(table);
  // The same for a transposed x, which is rare.
  add_hopper<Half, kMN, kK, Linear, Unactivated<Cooperative128x256Cluster2>, Unactivated<Cooperative64x128>>(table);
}

WARPGEMM_FAMILY(backward, fp16, bf16) {
  // dy @ W, and any product of two row-major matrices.
  add_hopper<Half, kK, kMN, Linear, PingPong128x192Cluster2, PingPong128x128, Cooperative128x64, Cooperative64x128,
             Cooperative64x64, Cooperative64x32>(table);
  // dy.T @ x
  add_hopper<Half, kMN, kMN, Linear, Unactivated<Cooperative128x256Cluster2>, Unactivated<PingPong128x192Cluster2>,
             Unactivated<PingPong128x128>, Unactivated<Cooperative192x192>, Unactivated<Cooperative192x96>,
             Unactivated<Cooperative128x192>, Unactivated<Cooperative64x128>, Unactivated<Cooperative64x64>>(table);
}

// With the tokens along wgmma's N.
WARPGEMM_FAMILY(swapped_forward, fp16, bf16) {
  add_swapped<Half, kK, kK, Linear, Swapped64, Swapped128, Swapped192, Swapped128PingPong>(table);
}

WARPGEMM_FAMILY(swapped_backward, fp16, bf16) {
  add_swapped<Half, kK, kMN, Linear, Swapped64, Swapped128, Swapped192, Swapped128PingPong>(table);
  add_swapped<Half, kMN, kMN, Linear, Unactivated<Swapped64>, Unactivated<Swapped128>, Unactivated<Swapped192>,
              Unactivated<Swapped128PingPong>>(table);
}

template <class Policy, class Config>
void add_every_layout(auto& table, int rate) {
  add_multistage<Policy, Config, Linear, kK, kK>(table, rate, true);
  add_multistage<Policy, Config, Linear, kK, kMN>(table, rate, true);
  add_multistage<Policy, Config, Linear, kMN, kMN>(table, rate, true);
  add_multistage<Policy, Config, Linear, kMN, kK>(table, rate, true);
}

WARPGEMM_FAMILY(mma_sync, fp16, bf16) {
  add_multistage<MmaSync<Half>, Huge<3>, Linear>(table, 1100, true);
  add_multistage<MmaSync<Half>, Wide, Linear>(table, 1040, true);
  add_every_layout<MmaSync<Half>, Large<3>>(table, 1024);
  add_every_layout<MmaSync<Half, 16, 16, Shape<2, 1>>, Small<4>>(table, 1024);
  add_multistage<MmaSync<Half, 16, 16, Shape<1, 2>>, Unaligned, Linear>(table, 1024, true);
  add_multistage<MmaSync<Half>, WordAligned, Linear, kMN, kMN>(table, 800, true);
  add_multistage<MmaSync<Half>, FewRows, Linear>(table, 512, true);
}

// The other types, and Turing's smaller instructions.
void add_other_mma_sync(auto& table) {
  add_multistage<MmaSync<Float16, 16, 8>, Large<2>, Linear>(table, 400);
  add_multistage<MmaSync<std::int8_t, 8, 16>, Large<2>, Linear>(table, 800);
  add_multistage<MmaSync<std::int8_t, 16, 32>, Large<3>, Linear>(table, 2048);
  add_multistage<MmaSync<std::int8_t, 16, 32>, Small<4>, Linear>(table, 2048);
  add_multistage<MmaSync<TFloat32, 16, 8>, Large<3>, Linear>(table, 400);
  add_multistage<MmaSync<TFloat32, 16, 8>, Small<4>, Linear>(table, 400);
  add_multistage<MmaSync<double, 8, 4>, Small<3>, Linear>(table, 60);
  add_multistage<MmaSync<double, 16, 8>, Small<3>, Linear>(table, 120);
}

WARPGEMM_FAMILY(other_types) {
  add_hopper<TFloat32, kK, kK, Linear, Cooperative128x256Cluster2, PingPong128x128, Cooperative64x64>(table);
  add_hopper<std::int8_t, kK, kK, Linear, Cooperative128x256Cluster2, PingPong128x128, Cooperative64x64>(table);
  add_other_mma_sync(table);
}

WARPGEMM_FAMILY(dot_product, fp16, bf16) {
  constexpr DataType kType = ElementTraits<Half>::kType;
  table.template add<kernel::DotProductKernel<Half, Linear>>({.loop = plan::MainLoop::DotProduct,
                                                              .op_class = OpClass::Simt,
                                                              .arch = Arch::Sm50,
                                                              .instruction = "fma",
                                                              .type = kType,
                                                              .results = kType,
                                                              .epilogue = Linear::kName,
                                                              .major_a = kK,
                                                              .major_b = kK,
                                                              .loads_unaligned = true,
                                                              .takes_transposed_copies = true,
                                                              .tile_m = 1,
                                                              .tile_n = 1,
                                                              .tile_k = 64,
                                                              .output_columns = 1,
                                                              .stages = 1});
}

WARPGEMM_FAMILY(wmma_and_simt) {
  using warp::SimtPolicy, warp::WmmaPolicy;
  using Cube = Shape<16, 16, 16>;
  add_multistage<WmmaPolicy<Cube, Float16>, Huge<3>, Linear>(table, 950);
  add_multistage<WmmaPolicy<Cube, Float16>, Large<2>, Linear>(table, 700);
  add_multistage<WmmaPolicy<Cube, Float16>, Small<2>, Linear>(table, 600);
  add_multistage<WmmaPolicy<Cube, BFloat16>, Huge<3>, Linear>(table, 950);
  add_multistage<WmmaPolicy<Cube, BFloat16>, Small<2>, Linear>(table, 600);
  add_multistage<WmmaPolicy<Cube, std::int8_t>, Small<2>, Linear>(table, 800);
  add_multistage<WmmaPolicy<Shape<16, 16, 8>, TFloat32>, Small<3>, Linear>(table, 200);
  add_multistage<WmmaPolicy<Shape<8, 8, 4>, double>, Small<3>, Linear>(table, 60);

  add_multistage<SimtPolicy<float>, LargeSimt, Linear>(table, 90);
  add_multistage<SimtPolicy<float>, Small<2>, Linear>(table, 70);
  add_multistage<SimtPolicy<double>, SmallSimtDouble, Linear>(table, 40);
  add_multistage<SimtPolicy<Float16>, Small<2>, Linear>(table, 60);
  add_multistage<SimtPolicy<BFloat16>, Small<2>, Linear>(table, 60);
  add_multistage<SimtPolicy<std::int8_t>, Small<2>, Linear>(table, 200);
}

}  // namespace warpgemm::kernels
