// Where a kernel runs.
#pragma once

#include <cuda_runtime_api.h>

namespace warpgemm::kernel {

struct Queue {
  int device;    // must be the current one
  int sm_count;  // that a persistent grid may fill
  cudaStream_t stream;
  bool starts_early =
      false;  // overlap the previous kernel's end; only if the code that runs was built for Sm90 or later
};

}  // namespace warpgemm::kernel
