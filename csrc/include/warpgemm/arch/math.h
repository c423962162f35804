// The special-function unit's approximations, one instruction each and good to about two units in the last place of
// fp32. The host computes the same functions exactly, so that code built on them can be tested there.
#pragma once

#include <cmath>

#include "warpgemm/core/macros.h"

namespace warpgemm::arch {

WARPGEMM_HOST_DEVICE float exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

WARPGEMM_HOST_DEVICE float log2(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::log2(x);
#endif
}

WARPGEMM_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

}  // namespace warpgemm::arch
