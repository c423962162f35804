// A warpgroup's tile of a product, built from wgmma instructions that read shared memory through descriptors.
#pragma once

#include "warpgemm/arch/wgmma.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::warp {

// GroupShape is the warpgroup's M x N; LayoutA and LayoutB are those of the block's tiles in shared memory.
template <class GroupShape, class Element, class LayoutA, class LayoutB>
class WgmmaTile {
  using Instruction = arch::Wgmma<Shape<64, GroupShape::kN, 32 / kBytesOf<Element>>, Element>;
  using InstructionShape = typename Instruction::Shape;
  static_assert(GroupShape::kM % InstructionShape::kM == 0);

 public:
  // Each of the four warps receives 16 of an instruction's 64 rows.
  using Accumulator =
      warp::Accumulator<SumOf<Element>, GroupShape::kM / InstructionShape::kM, GroupShape::kN, InstructionShape::kM>;

  // `row` places the warpgroup in the block's tile.
  WARPGEMM_DEVICE explicit WgmmaTile(int row) : offset_a_(row / InstructionShape::kM * kStripBytes) {}

  // Starts the products of one stage, as one group. Unless `accumulate`, they overwrite the sums. A stage is A's tile
  // and then B's, `Repeats` times over.
  template <int Repeats>
  WARPGEMM_DEVICE void start(Accumulator& sum, arch::SharedAddress stage, bool accumulate) const {
    const auto tile_a = arch::MatrixDescriptor::at(stage + offset_a_, panel_bytes<LayoutA>(), LayoutA::kLineBytes);
    const auto tile_b =
        arch::MatrixDescriptor::at(stage + LayoutA::kBytes, panel_bytes<LayoutB>(), LayoutB::kLineBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int depth = 0; depth < Repeats * LayoutA::kDepth; depth += InstructionShape::kK) {
      const int repeat = depth / LayoutA::kDepth * (LayoutA::kBytes + LayoutB::kBytes), k = depth % LayoutA::kDepth;
#pragma unroll
      for (int i = 0; i < Accumulator::kStrips; ++i) {
        // The hardware applies the swizzle to the address that it computes, so descriptors move without it.
        Instruction::template issue<LayoutA::kMajor, LayoutB::kMajor>(
            sum.strips[i].values, tile_a.advanced(repeat + i * kStripBytes + LayoutA::unswizzled(0, k)),
            tile_b.advanced(repeat + LayoutB::unswizzled(0, k)), accumulate || depth > 0);
      }
    }
    arch::wgmma_commit();
  }

  // Waits for every group but the one just started: their stages may then be refilled.
  static WARPGEMM_DEVICE void wait_previous() { arch::wgmma_wait<1>(); }

  // Waits for every group: the sums may then be read.
  static WARPGEMM_DEVICE void wait_all(Accumulator& sum) {
    arch::wgmma_wait<0>();
#pragma unroll
    for (auto& strip : sum.strips) arch::pin_registers(strip.values);  // the compiler thinks wgmma wrote them at once
  }

 private:
  static constexpr int kStripBytes = LayoutA::unswizzled(InstructionShape::kM, 0);

  // A K-major tile is a single panel, and wgmma ignores the field.
  template <class Layout>
  static WARPGEMM_DEVICE constexpr int panel_bytes() {
    return Layout::kMajor == Major::MN ? Layout::kPanelBytes : 0;
  }

  int offset_a_;
};

}  // namespace warpgemm::warp
