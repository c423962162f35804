// The kernels of grouped products. The mma.sync kernels serve whatever the lean Hopper kernels do not.
#pragma once

#include "kernels/packed.cuh"
#include "warpgemm/epilogue/expert_backward.h"
#include "warpgemm/epilogue/gated.h"
#include "warpgemm/scheduler/grouped.cuh"

namespace warpgemm::kernels {

template <class Kernel, Grouping Side>
void add_with_groups(auto& table, plan::Kernel description) {
  description.grouping = Side;
  description.takes_transposed_copies = true;
  description.can_split_in_cluster = description.can_split_in_workspace = description.sums_rows = false;
  table.template add<Kernel>(description);
}

template <Grouping Side, class Element, Major MajorA, Major MajorB, class Epilogue, class... Configs>
void add_grouped_hopper(auto& table) {
  const auto add = [&]<class Config>(Config*) {
    using Mainloop = mainloop::Hopper<Config, Element, MajorA, MajorB, Epilogue::kAccumulators>;
    using Kernel =
        kernel::HopperKernel<Mainloop, scheduler::Grouped<Mainloop, Side, typename Config::Cluster>, Epilogue>;
    plan::Kernel description = describe_hopper<Kernel>();
    description.gathers = Kernel::kGathers;
    add_with_groups<Kernel, Side>(table, description);
  };
  (add(static_cast<Lean<Configs>*>(nullptr)), ...);
}

template <Grouping Side, class Policy, class Config, class Epilogue, Major MajorA = kK, Major MajorB = kK>
void add_grouped_multistage(auto& table, int rate) {
  using Mainloop = mainloop::Multistage<Config, Policy, MajorA, MajorB, Epilogue::kAccumulators>;
  using Scheduler = scheduler::Grouped<Mainloop, Side, Shape<1, 1>, Config::kMinBlocks>;
  using Kernel = kernel::MultistageKernel<Mainloop, Scheduler, Epilogue>;
  add_with_groups<Kernel, Side>(table, describe_multistage<Kernel>(rate));
}

inline constexpr Grouping kRows = Grouping::Rows;

// A layer, the gradient of its input, and that of its weight.
WARPGEMM_FAMILY(grouped, fp16, bf16) {
  using Linear = epilogue::Linear<>;
  add_grouped_hopper<kRows, Half, kK, kK, Linear, Cooperative128x256Across, PingPong128x128Across, Cooperative64x128,
                     Cooperative16x64>(table);
  add_grouped_hopper<kRows, Half, kK, kMN, Linear, Cooperative128x256Across, Cooperative64x128>(table);
  add_grouped_hopper<Grouping::K, Half, kMN, kMN, Linear, Cooperative128x256Cluster2, PingPong128x192Cluster2>(table);
  add_grouped_multistage<kRows, MmaSync<Half>, LargeInEightWarps, Linear>(table, 900);
  add_grouped_multistage<kRows, MmaSync<Half>, FewRows, Linear>(table, 512);
  add_grouped_multistage<kRows, MmaSync<Half>, LargeInEightWarps, Linear, kK, kMN>(table, 900);
  add_grouped_multistage<Grouping::K, MmaSync<Half>, Large<3>, Linear, kMN, kMN>(table, 1024);
}

// Eight warps, each as wide as the runs of a row reduction.
struct LargeReducing : MultistageConfig<Shape<128, 128>, Shape<32, epilogue::kReducedColumns>, 3, 1> {};

WARPGEMM_FAMILY(hidden_experts, fp16, bf16) {
  using epilogue::ExpertBackward, epilogue::Gated;
  add_grouped_hopper<kRows, Half, kK, kK, Gated, Cooperative128x256Across, Gathering<Cooperative128x256Alone>,
                     Gathering<Cooperative192x192>, Gathering<Cooperative64x128>, Gathering<Cooperative16x64>>(table);
  using Interleaved = MmaSync<Half, 16, 16, Shape<1, 2>>;  // so that a warp has columns of both halves of B
  add_grouped_multistage<kRows, Interleaved, Large<3>, Gated>(table, 1024);
  add_grouped_multistage<kRows, Interleaved, FewRows, Gated>(table, 512);

  add_grouped_hopper<kRows, Half, kK, kMN, ExpertBackward, Backward128x128Across>(table);
  add_grouped_multistage<kRows, MmaSync<Half>, LargeReducing, ExpertBackward, kK, kMN>(table, 900);
}

WARPGEMM_FAMILY(packed_experts, fp16, bf16) {
  using Linear = epilogue::Linear<>;
  using epilogue::RowScaled;
  add_grouped_hopper<kRows, Packed<Packing::Int4, Half>, kK, kK, Linear, Int4Weight128x256Cluster2, Int4Weight64x128,
                     Int4Weight16x128>(table);
  add_grouped_multistage<kRows, warp::PackedMmaPolicy<Packing::Int4, Half>, LargeInEightWarps, Linear>(table, 750);
  add_grouped_multistage<kRows, warp::PackedMmaPolicy<Packing::Int4, Half>, FewRows, Linear>(table, 375);
  add_grouped_hopper<kRows, Scaled<Float8E4M3, Half>, kK, kK, RowScaled, Cooperative128x160, Cooperative16x64>(table);
  add_grouped_multistage<kRows, ScaledMmaSync<Float8E4M3, 16, 32, Half>, Small<4>, RowScaled>(table, 550);
  add_grouped_hopper<kRows, BlockScaled<Half>, kK, kK, Linear, Blocks128x128, Cooperative16x64>(table);
}

// Experts are seldom stored in 8-bit integers, so those have only mma.sync.
WARPGEMM_FAMILY(int8_experts, fp16, bf16) {
  using warp::PackedMmaPolicy;
  add_grouped_multistage<kRows, PackedMmaPolicy<Packing::Int8, Half>, FewRows, epilogue::WeightScaled>(table, 375);
  add_grouped_multistage<kRows, PackedMmaPolicy<Packing::Int8Groups, Half>, FewRows, epilogue::Linear<>>(table, 350);
  add_grouped_multistage<kRows, ScaledMmaSync<std::int8_t, 16, 32, Half>, Small<4>, epilogue::RowScaled>(table, 1100);
}

}  // namespace warpgemm::kernels
