// Turns a run-time index into a compile-time one.
#pragma once

#include <type_traits>

#include "warpgemm/core/macros.h"

namespace warpgemm {

// Registers cannot be indexed at run time. This bisects to a branch in which `index` is an integral_constant.
template <int Last, int First = 0, class Use>
WARPGEMM_HOST_DEVICE void with_constant(int index, Use use) {
  if constexpr (Last - First == 1) {
    use(std::integral_constant<int, First>{});
  } else if (constexpr int kMiddle = (First + Last) / 2; index < kMiddle) {
    with_constant<kMiddle, First>(index, use);
  } else {
    with_constant<Last, kMiddle>(index, use);
  }
}

}  // namespace warpgemm
