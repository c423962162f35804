// Launches a kernel class: one with `Params`, `kThreads`, `kMinBlocks`, `kSharedBytes` and a device function `run`,
// which calls arch::pdl_wait before it touches global memory.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "warpgemm/core/shape.h"
#include "warpgemm/kernel/queue.h"

// Lets a kernel take its parameters' address without copying them. GPUs before Sm70 lack it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define WARPGEMM_GRID_CONSTANT
#else
#define WARPGEMM_GRID_CONSTANT __grid_constant__
#endif

namespace warpgemm::kernel {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    entry(const WARPGEMM_GRID_CONSTANT typename Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];  // the period of the widest swizzle
  Kernel::run(params, shared);
}

#ifdef __CUDACC_RTC__
template <class Kernel>
cudaError_t launch(const typename Kernel::Params& params, Grid grid, const Queue& queue);
#else

// Raises a kernel's limit on shared memory, once for each device. Each .cu file has its own copy of `entry`, so this
// function and `launch` are static: a flag that all files shared would leave the other copies at the default limit.
template <class Kernel>
static cudaError_t allow_shared_memory(int device) {
  static std::atomic<std::uint64_t> done{0};
  const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
  if (Kernel::kSharedBytes <= 48 * 1024 || (done.load() & bit) != 0) return cudaSuccess;
  const cudaError_t error =
      cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::kSharedBytes);
  if (error == cudaSuccess) done |= bit;
  return error;
}

template <class Kernel>
static cudaError_t launch(const typename Kernel::Params& params, Grid grid, const Queue& queue) {
  if (grid.blocks == 0) return cudaSuccess;
  if (const cudaError_t error = allow_shared_memory<Kernel>(queue.device)) return error;

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.cluster_size > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  if (queue.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(Kernel::kThreads), Kernel::kSharedBytes, queue.stream, attributes, count};
  return cudaLaunchKernelEx(&config, entry<Kernel>, params);
}

#endif

}  // namespace warpgemm::kernel
