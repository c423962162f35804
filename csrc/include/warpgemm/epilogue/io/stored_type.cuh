// Finds the type of an operand's elements in memory.
#pragma once

#include <type_traits>

#include "warpgemm/core/element.cuh"
#include "warpgemm/epilogue/operands.h"

namespace warpgemm::epilogue {

// Calls `use` with a null pointer to that type, in a kernel whose results are of type `Result`.
template <class Result, class Operand, class Use>
WARPGEMM_DEVICE void with_stored_type(const Operand& operand, Use use) {
  using Acc = AccOf<Result>;
  if constexpr (Operand::kPrecision == Precision::Either && !std::is_same_v<Result, Acc>) {
    operand.type == ElementTraits<Acc>::kType ? use(static_cast<Acc*>(nullptr)) : use(static_cast<Result*>(nullptr));
  } else {
    use(static_cast<std::conditional_t<Operand::kPrecision == Precision::Result, Result, Acc>*>(nullptr));
  }
}

}  // namespace warpgemm::epilogue
