// The kernels of the loss. They all stop at the last token that is not ignored, which only the device knows.
#pragma once

#include "kernels/family.cuh"
#include "warpgemm/epilogue/linear.h"
#include "warpgemm/epilogue/logits.h"
#include "warpgemm/scheduler/limited.cuh"

namespace warpgemm::kernels {

template <class Kernel>
void add_with_limits(auto& table, plan::Kernel description) {
  description.has_limits = description.takes_transposed_copies = true;
  description.can_split_in_cluster = false;
  table.template add<Kernel>(description);
}

// One mma.sync kernel, and one Hopper kernel for each of the `Configs`.
template <class Half, Major MajorA, Major MajorB, class Epilogue, class... Configs>
void add_limited(auto& table) {
  const auto add_hopper = [&]<class Mainloop>(Mainloop*) {
    using Kernel = kernel::HopperKernel<Mainloop, scheduler::Limited<scheduler::Persistent, Mainloop>, Epilogue>;
    add_with_limits<Kernel>(table, describe_hopper<Kernel>());
  };
  (add_hopper(static_cast<mainloop::Hopper<Configs, Half, MajorA, MajorB, 1>*>(nullptr)), ...);

  using Mainloop = mainloop::Multistage<Large<3>, MmaSync<Half>, MajorA, MajorB, 1>;
  using Kernel = kernel::MultistageKernel<Mainloop, scheduler::Limited<scheduler::SingleTile, Mainloop>, Epilogue>;
  add_with_limits<Kernel>(table, describe_multistage<Kernel>(1024));
}

WARPGEMM_FAMILY(output_layer, fp16, bf16) {
  add_limited<Half, kK, kK, epilogue::Logits, Lean<Deep128x192>>(table);
  add_limited<Half, kK, kK, epilogue::LogitGradient, Lean<Deep128x192>>(table);
  // The gradients of x and of the weight.
  add_limited<Half, kK, kMN, epilogue::Linear<>, Unactivated<Cooperative128x256Cluster2>,
              Unactivated<Cooperative128x192>>(table);
  add_limited<Half, kMN, kMN, epilogue::Linear<>, Unactivated<Cooperative128x256Cluster2>,
              Unactivated<PingPong128x192Cluster2>, Unactivated<Cooperative128x64>>(table);
}

}  // namespace warpgemm::kernels
