// Where a kernel runs.
#pragma once

#include <cuda_runtime_api.h>

namespace warpgemm::kernel {

struct Queue {
  int device;    // must be the current one
  int sm_count;  // the number of SMs that a persistent grid may fill
  cudaStream_t stream;
  // Whether it uses programmatic dependent launch, which needs code that was built for Sm90 or later.
  bool starts_early = false;
};

}  // namespace warpgemm::kernel
