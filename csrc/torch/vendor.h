// A product on a GPU for which there is no kernel of ours: cuBLAS multiplies, and ATen applies the epilogue.
#pragma once

#include "call.h"

namespace warpgemm::ops::vendor {

// The output, and with `saves` the activation's argument. `capability` is the GPU's, as 10 * major + minor.
TensorPair gemm(const Call& call, bool saves, int capability);

}  // namespace warpgemm::ops::vendor
