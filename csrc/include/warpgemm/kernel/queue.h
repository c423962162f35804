// Where a kernel runs.
#pragma once

#include <cuda_runtime_api.h>

namespace warpgemm::kernel {

struct Queue {
  int device;    // must be the current one
  int sm_count;  // that a persistent grid may fill
  cudaStream_t stream;
};

}  // namespace warpgemm::kernel
