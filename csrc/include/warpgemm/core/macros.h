// Function qualifiers that let one header serve both nvcc and a plain C++ compiler.
#pragma once

#ifdef __CUDACC__
#define WARPGEMM_HOST_DEVICE __host__ __device__ __forceinline__
#define WARPGEMM_DEVICE __device__ __forceinline__
#else
#define WARPGEMM_HOST_DEVICE inline
#endif

#ifdef __CUDA_ARCH__
#define WARPGEMM_UNROLL _Pragma("unroll")
#else
#define WARPGEMM_UNROLL
#endif
