// Function qualifiers that let one header serve both nvcc and a plain C++ compiler.
#pragma once

#ifdef __CUDACC__
#define WARPGEMM_HOST_DEVICE __host__ __device__ __forceinline__
#define WARPGEMM_DEVICE __device__ __forceinline__
// For a template that calls whatever it is given, be that a host function or a device function.
#define WARPGEMM_CALLS_EITHER _Pragma("nv_exec_check_disable")
#else
#define WARPGEMM_HOST_DEVICE inline
#define WARPGEMM_DEVICE inline
#define WARPGEMM_CALLS_EITHER
#endif

#ifdef __CUDA_ARCH__
#define WARPGEMM_UNROLL _Pragma("unroll")
#else
#define WARPGEMM_UNROLL
#endif
