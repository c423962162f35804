// A warpgroup's tile of a product, built from wgmma instructions that read shared memory through descriptors.
#pragma once

#include <type_traits>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/wgmma.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/warp/accumulator.h"

namespace warpgemm::warp {

// Waits for every group: the accumulator may then be read.
template <class Accumulator>
WARPGEMM_DEVICE void wait_for_accumulator(Accumulator& acc) {
  arch::wgmma_wait<0>();
#pragma unroll
  for (auto& fragment : acc.fragments)
    arch::pin_registers(fragment.values);  // the compiler thinks wgmma wrote them at once
}

// GroupShape is the warpgroup's M x N; LayoutA and LayoutB are those of the block's tiles in shared memory.
template <class GroupShape, class Element, class LayoutA, class LayoutB>
class WgmmaTile {
  using Instruction = arch::Wgmma<Shape<64, GroupShape::kN, 32 / kBytesOf<Element>>, Element>;
  using InstructionShape = typename Instruction::Shape;
  static_assert(GroupShape::kM % InstructionShape::kM == 0);

 public:
  // Each of the four warps receives 16 of an instruction's 64 rows.
  using Accumulator =
      warp::Accumulator<AccOf<Element>, GroupShape::kM / InstructionShape::kM, GroupShape::kN, InstructionShape::kM>;

  static constexpr bool kIsSynchronous = false;  // whether `start` also waits for its products

  // `row` is the warpgroup's first row in the block's tile. Only int4 uses the size of a quantization group.
  WARPGEMM_DEVICE WgmmaTile(int row, int /*group_size*/) : offset_a_(row / InstructionShape::kM * kFragmentBytes) {}

  // Starts the products of one stage, as one group. Unless `accumulate`, they overwrite the accumulator. A stage is A's
  // tile and then B's, `Repeats` times over. Of an accumulator that is wider than this tile, it uses the first columns.
  template <int Repeats, class AnyAccumulator>
  WARPGEMM_DEVICE void start(AnyAccumulator& acc, arch::SharedAddress stage, bool accumulate) const {
    const auto tile_a = arch::MatrixDescriptor::at(stage + offset_a_, panel_bytes<LayoutA>(), LayoutA::kLineBytes);
    const auto tile_b =
        arch::MatrixDescriptor::at(stage + LayoutA::kBytes, panel_bytes<LayoutB>(), LayoutB::kLineBytes);
    arch::wgmma_fence();
#pragma unroll
    for (int stage_k = 0; stage_k < Repeats * LayoutA::kTileK; stage_k += InstructionShape::kK) {
      const int repeat = stage_k / LayoutA::kTileK * (LayoutA::kBytes + LayoutB::kBytes), k = stage_k % LayoutA::kTileK;
#pragma unroll
      for (int i = 0; i < Accumulator::kFragments; ++i) {
        // The hardware applies the swizzle to the address that it computes, so descriptors move without it.
        Instruction::template issue<LayoutA::kMajor, LayoutB::kMajor>(
            reinterpret_cast<AccOf<Element>(&)[GroupShape::kN / 2]>(acc.fragments[i].values),
            tile_a.advanced(repeat + i * kFragmentBytes + LayoutA::unswizzled(0, k)),
            tile_b.advanced(repeat + LayoutB::unswizzled(0, k)), accumulate || stage_k > 0);
      }
    }
    arch::wgmma_commit();
  }

  // Waits for every group but the one just started: their stages may then be refilled.
  static WARPGEMM_DEVICE void wait_previous() { arch::wgmma_wait<1>(); }

 private:
  static constexpr int kFragmentBytes = LayoutA::unswizzled(InstructionShape::kM, 0);

  // A K-major tile is a single panel, and wgmma ignores the field.
  template <class Layout>
  static WARPGEMM_DEVICE constexpr int panel_bytes() {
    return Layout::kMajor == Major::MN ? Layout::kPanelBytes : 0;
  }

  int offset_a_;
};

// The same for fp8, whose products the tensor cores add in fewer bits than fp32 has. So each 128 k go
// into a temporary fragment, which is then added to the accumulator. Meanwhile the tensor cores serve another
// warpgroup. With a layout of `Scales`, the addition is a multiply-add, so block scales cost next to nothing.
template <class GroupShape, class Element, class LayoutA, class LayoutB, class Scales = void>
class Float8WgmmaTile {
  using Instruction = arch::Wgmma<Shape<64, GroupShape::kN, 32>, Element>;

 public:
  using Accumulator = warp::Accumulator<float, GroupShape::kM / 64, GroupShape::kN, 64>;
  static constexpr bool kIsSynchronous = true;

  WARPGEMM_DEVICE Float8WgmmaTile(int row, int /*group_size*/)
      : offset_a_(LayoutA::unswizzled(row, 0)), own_row_(row + arch::warp_in_group() * 16 + arch::lane_id() / 4) {}

  template <int Repeats>
  WARPGEMM_DEVICE void start(Accumulator& acc, arch::SharedAddress stage, bool accumulate) const {
    const auto tile_a = arch::MatrixDescriptor::at(stage + offset_a_, 0, LayoutA::kLineBytes);
    const auto tile_b = arch::MatrixDescriptor::at(stage + LayoutA::kBytes, 0, LayoutB::kLineBytes);
#pragma unroll
    for (int group = 0; group < Repeats * Accumulator::kFragments; ++group) {
      const int fragment = group % Accumulator::kFragments, repeat = group / Accumulator::kFragments;
      const int offset = repeat * (LayoutA::kBytes + LayoutB::kBytes);
      Fragment<float, GroupShape::kN> part;
      arch::wgmma_fence();
#pragma unroll
      for (int k = 0; k < LayoutA::kTileK; k += 32) {
        Instruction::template issue<Major::K, Major::K>(part.values,
                                                        tile_a.advanced(offset + LayoutA::unswizzled(fragment * 64, k)),
                                                        tile_b.advanced(offset + k), k > 0);
      }
      arch::wgmma_commit();
      const float2 factors = factors_of(stage, fragment, repeat);
      arch::wgmma_wait<0>();
      arch::pin_registers(part.values);
      float (&total)[part.kValues] = acc.fragments[fragment].values;
#pragma unroll
      for (int i = 0; i < part.kValues; ++i) {
        const float factor = part.row(0, i) == 0 ? factors.x : factors.y;
        total[i] = accumulate || repeat > 0 ? fmaf(factor, part.values[i], total[i]) : factor * part.values[i];
      }
      arch::pin_registers(total);
    }
  }

 private:
  // For the thread's two rows of a fragment.
  WARPGEMM_DEVICE float2 factors_of(arch::SharedAddress stage, int fragment, int block) const {
    if constexpr (std::is_void_v<Scales>) {
      return {1, 1};
    } else {
      const auto load = [&](int offset) { return __uint_as_float(arch::load_shared<32>(stage + offset)); };
      const int row = own_row_ + fragment * 64;
      const float of_b = load(Scales::of_b(block));
      return {of_b * load(Scales::of_a(row, block)), of_b * load(Scales::of_a(row + 8, block))};
    }
  }

  int offset_a_, own_row_;
};

}  // namespace warpgemm::warp
