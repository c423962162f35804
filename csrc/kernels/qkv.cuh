// The kernels that make attention's queries, keys and values in one launch.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/qkv.h"

namespace warpgemm::kernels {

WARPGEMM_FAMILY(attention_inputs, fp16, bf16) {
  add_hopper<Half, kK, kK, epilogue::Qkv, Lean<Heads256x128Cluster2>, Lean<Heads128x128Cluster2>, Lean<PingPong128x128>,
             Lean<Cooperative64x128>, Lean<Heads16x128>>(table);
}

}  // namespace warpgemm::kernels
