// Arithmetic on the types of accumulators: fp32, fp64 and int32.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "warpgemm/core/macros.h"

namespace warpgemm {

// a * b + c, rounded once. Integers wrap.
WARPGEMM_HOST_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
WARPGEMM_HOST_DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
WARPGEMM_HOST_DEVICE int multiply_add(int a, int b, int c) {
  return static_cast<int>(static_cast<unsigned>(a) * b + c);
}

// a * b, rounded at once. The compiler would otherwise fuse it into a later addition in some kernels but not in others.
WARPGEMM_HOST_DEVICE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// A factor, converted once on the host to each type of accumulator.
class Scale {
 public:
  constexpr Scale(double value = 1)
      : fp64_(value),
        fp32_(static_cast<float>(value)),
        integer_(value >= INT32_MIN && value <= INT32_MAX ? static_cast<int>(value) : 0) {}

  template <class Acc>
  [[nodiscard]] WARPGEMM_HOST_DEVICE Acc as() const {
    if constexpr (std::is_same_v<Acc, double>) {
      return fp64_;
    } else if constexpr (std::is_same_v<Acc, float>) {
      return fp32_;
    } else {
      return integer_;
    }
  }

 private:
  double fp64_;
  float fp32_;
  int integer_;
};

}  // namespace warpgemm
