// The driver's functions. Asking the runtime for them keeps libcuda off the link line, so the library loads without a
// driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifndef __CUDACC_RTC__
namespace warpgemm::arch {

// In the form that it had in a version of CUDA; null if the driver lacks it.
inline void* driver_function(const char* name, [[maybe_unused]] unsigned version) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &found, version, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &found, cudaEnableDefault);
#endif
  return found;
}

}  // namespace warpgemm::arch
#endif

// The function of that name, which is looked up once.
#define WARPGEMM_DRIVER(name, version)                                                     \
  [] {                                                                                     \
    static void* const function = ::warpgemm::arch::driver_function(#name, version);       \
    return reinterpret_cast<decltype(&(name))>(function); /* NOLINT(*-reinterpret-cast) */ \
  }()
