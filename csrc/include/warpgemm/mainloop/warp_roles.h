// How a warp-specialised block divides its warps and registers between the producer and the consumers.
#pragma once

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/enums.h"

namespace warpgemm::mainloop {

// `Acc` is the shape of the block's accumulator, whose M runs along wgmma's 64 rows. The last `CopyingWarps` of the
// producers fill a part of each stage with cp.async, and then only the first uses TMA.
template <Schedule How, class Acc, int ProducerWarps, int CopyingWarps = 0>
struct WarpRoles {
  using AccShape = Acc;
  static constexpr bool kIsPingPong = How == Schedule::PingPong;

  // In a tile of fewer than 64 rows, wgmma reads on into B's rows, and the warps that receive those results ignore
  // them: the tensor cores have time to spare there, and the pipeline holds that much more of the weight.
  static constexpr int kGroupRows = kIsPingPong ? Acc::kM : (Acc::kM > 192 ? 128 : 64);
  static constexpr int kConsumers = kIsPingPong ? 2 : ceil_div(Acc::kM, kGroupRows);
  static constexpr int kConsumerWarps = kConsumers * arch::kWarpgroupWarps;
  static constexpr int kWarpsWithRows = Acc::kM < 64 ? Acc::kM / 16 : kConsumerWarps;
  static constexpr int kWarpsReadingStage = kIsPingPong ? arch::kWarpgroupWarps : kConsumerWarps;

  // A single consumer needs no more registers than it starts with. Beside more, the producers are a whole warpgroup,
  // which gives its registers away.
  static constexpr bool kMovesRegisters = kConsumers > 1;
  static constexpr int kProducerWarps = ProducerWarps, kCopyingWarps = CopyingWarps;
  static constexpr int kThreads =
      (kConsumerWarps + (kMovesRegisters ? arch::kWarpgroupWarps : kProducerWarps)) * kWarpSize;
  static constexpr int kAccRegisters = kGroupRows * Acc::kN / arch::kWarpgroupSize;
  static constexpr bool kIsShortOfRegisters = kAccRegisters > 160;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : (kIsShortOfRegisters ? 24 : 40);
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : (kIsShortOfRegisters ? 240 : 232);
};

}  // namespace warpgemm::mainloop
