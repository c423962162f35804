// The kernels that make attention's queries, keys and values in one launch.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/qkv.h"

namespace warpgemm::kernels {

WARPGEMM_FAMILY(attention_inputs, fp16, bf16) {
  add_hopper<Half, kK, kK, epilogue::Qkv, Lean<Cooperative256x128Cluster2>, Lean<PingPong128x128Cluster2>,
             Lean<Cooperative64x128>>(table);
}

}  // namespace warpgemm::kernels
