// The larger and the smaller of two numbers. Unlike fmaxf and fminf, they keep NaN, as PyTorch does.
#pragma once

#include "warpgemm/core/macros.h"

namespace warpgemm::arch {

WARPGEMM_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

WARPGEMM_DEVICE float minimum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

}  // namespace warpgemm::arch
