// The kernels of sparse and quantized products.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/scaled.h"
#include "warpgemm/warp/packed_mma_tile.cuh"

namespace warpgemm::kernels {

template <Packing How, class Half, class Epilogue, class... HopperConfigs>
void add_packed(auto& table, int mma_sync_rate) {
  add_hopper<Packed<How, Half>, kK, kK, Epilogue, HopperConfigs...>(table);
  add_multistage<warp::PackedMmaPolicy<How, Half>, LargeInEightWarps, Epilogue>(table, mma_sync_rate);
  add_multistage<warp::PackedMmaPolicy<How, Half>, FewRows, Epilogue>(table, mma_sync_rate / 2);
}

WARPGEMM_FAMILY(sparse, fp16, bf16) {
  add_packed<Packing::Sparse, Half, epilogue::Linear<>, Lean<Sparse256x128Cluster4>, Lean<Sparse256x128Cluster2>,
             Lean<Sparse128x128PingPong>, Sparse256x128, Packed128x128, Lean<Packed64x128>, Packed64x64, Packed16x64>(
      table, 900);
}

WARPGEMM_FAMILY(integer_weights, fp16, bf16) {
  add_packed<Packing::Int8, Half, epilogue::WeightScaled, Lean<Int8Weight128x256Cluster2>, Packed128x128,
             Lean<Packed64x128>, Packed64x64, Lean<Packed16x128>, Packed16x64>(table, 750);
  add_packed<Packing::Int4, Half, epilogue::Linear<>, Lean<Int4Weight128x256Cluster2>, Packed128x128,
             Lean<Int4Weight64x128>, Int4Weight64x64, Lean<Int4Weight32x128>, Lean<Int4Weight16x128>, Int4Weight16x64>(
      table, 750);
}

WARPGEMM_FAMILY(int8_groups, fp16, bf16) {
  add_packed<Packing::Int8Groups, Half, epilogue::Linear<>, Lean<Int8Groups128x128>, Packed64x64, Lean<Packed16x64>>(
      table, 700);
}

WARPGEMM_FAMILY(block_scaled, fp16, bf16) {
  add_hopper<BlockScaled<Half>, kK, kK, epilogue::Linear<>, Lean<Scaled256x128Cluster2>, Lean<Blocks128x128>,
             Lean<Blocks192x128Cluster2>, Blocks128x64, Lean<Cooperative16x64>, Lean<Cooperative16x32>>(table);
}

template <class Narrow, int M, int K, class Half>
using ScaledMmaSync = warp::ScaledMmaPolicy<arch::MmaSync<Shape<M, 8, K>, Narrow>, Half>;

// Both operands have 8 bits, and Half is the type of the results.
WARPGEMM_FAMILY(scaled, fp16, bf16) {
  using epilogue::RowScaled;
  add_hopper<Scaled<Float8E4M3, Half>, kK, kK, RowScaled, Lean<Scaled256x128Cluster2>, Cooperative128x160,
             Lean<Cooperative128x128>, Cooperative128x64, Lean<Cooperative16x64>, Cooperative16x32>(table);
  add_hopper<Scaled<Float8E5M2, Half>, kK, kK, RowScaled, Lean<Scaled256x128Cluster2>, Cooperative128x64>(table);
  add_hopper<Scaled<std::int8_t, Half>, kK, kK, RowScaled, Lean<Scaled128x256Cluster2>, Scaled128x128PingPong,
             Cooperative128x64, Lean<Cooperative64x64>, Cooperative16x32>(table);
  add_multistage<ScaledMmaSync<Float8E4M3, 16, 32, Half>, Small<4>, RowScaled>(table, 550);
  add_multistage<ScaledMmaSync<Float8E4M3, 16, 32, Half>, FewRows, RowScaled>(table, 275);
  add_multistage<ScaledMmaSync<Float8E5M2, 16, 32, Half>, Small<4>, RowScaled>(table, 550);
  add_multistage<ScaledMmaSync<std::int8_t, 16, 32, Half>, Large<3>, RowScaled>(table, 2048);
  add_multistage<ScaledMmaSync<std::int8_t, 16, 32, Half>, FewRows, RowScaled>(table, 1024);
  add_multistage<ScaledMmaSync<std::int8_t, 8, 16, Half>, Small<2>, RowScaled>(table, 700);
}

}  // namespace warpgemm::kernels
