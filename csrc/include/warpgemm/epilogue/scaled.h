// The epilogues of quantized products. They multiply the accumulator by fp32 scales, and then continue as Linear.
#pragma once

#include "warpgemm/epilogue/linear.h"

namespace warpgemm::epilogue {

// For an int8 weight beside 16-bit activations: a scale for each row of the weight.
struct WeightScaled : Linear<> {
  static constexpr std::string_view kName = "weight_scaled";

  PerColumn<"b_scale", Precision::Accumulator> b_scale;

  using Operands = Linear::Operands::After<&WeightScaled::b_scale>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    tile.combine(b_scale, [](float acc, float scale) { return rounded_product(acc, scale); });
    Linear::apply(tile);
  }
};

// For two 8-bit operands: a scale for each row of each. Their kernels for 16-bit results also serve fp32 ones.
struct RowScaled : Linear<BuiltIn, Precision::Either> {
  static constexpr std::string_view kName = "row_scaled";

  PerRow<"a_scale", Precision::Accumulator> a_scale;
  PerColumn<"b_scale", Precision::Accumulator> b_scale;

  using Operands = Linear::Operands::After<&RowScaled::a_scale, &RowScaled::b_scale>;

  WARPGEMM_DEVICE void apply(auto& tile) const {
    const auto times = [](float acc, float scale) { return rounded_product(acc, scale); };
    tile.for_each([&](auto subtile) {
      subtile.combine(a_scale, times);
      subtile.combine(b_scale, times);
    });
    Linear::apply(tile);
  }
};

}  // namespace warpgemm::epilogue
