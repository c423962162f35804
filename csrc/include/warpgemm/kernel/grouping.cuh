// How a kernel with a grouped scheduler sees its problem and its epilogue. For any other kernel they are as given.
#pragma once

#include "warpgemm/epilogue/activation.h"
#include "warpgemm/epilogue/operands.h"
#include "warpgemm/scheduler/scheduler.h"

namespace warpgemm::kernel {

template <class Scheduler>
inline constexpr Grouping kGroupingOf = Grouping::None;
template <class Scheduler>
  requires requires { Scheduler::kGrouping; }
inline constexpr Grouping kGroupingOf<Scheduler> = Scheduler::kGrouping;

// Every operand that has the output's rows becomes windows. One with a value for each column has a row for each group.
template <epilogue::Epilogue Epilogue>
Epilogue in_windows(Epilogue epilogue, const Problem& problem) {
  if (problem.groups.side != Grouping::Rows) return epilogue;
  Epilogue::Operands::for_each(epilogue, [&]<class Operand>(Operand& operand) {
    if (Operand::kKind != epilogue::OperandKind::PerColumn)
      static_cast<Matrix&>(operand) = windows_ending_at_each_row(operand, problem.m);
  });
  return epilogue;
}

// A tile's position names its window and not its group, so the epilogue is given that group's row of each vector. The
// rows after the last group have none, and no activation either: their accumulator of zeros is stored as it is.
template <class Scheduler, epilogue::Epilogue Epilogue>
WARPGEMM_DEVICE decltype(auto) epilogue_of_tile(const Epilogue& epilogue, const Scheduler& scheduler,
                                                typename Scheduler::Work work) {
  if constexpr (kGroupingOf<Scheduler> != Grouping::Rows) {
    return epilogue;
  } else {
    Epilogue own = epilogue;
    const auto select = [&]<class Operand>(Operand& operand) {
      if constexpr (Operand::kKind == epilogue::OperandKind::PerColumn) {
        const std::int64_t offset = work.group * operand.batch_stride * (operand.type == DataType::Float32 ? 4 : 2);
        operand.data = operand && !scheduler.is_rest(work) ? static_cast<char*>(operand.data) + offset : nullptr;
        operand.batch_stride = 0;
      }
    };
    Epilogue::Operands::unpack(own, [&](auto&... operands) { (select(operands), ...); });
    if (scheduler.is_rest(work)) own.activation = Activation::None;
    return own;
  }
}

}  // namespace warpgemm::kernel
