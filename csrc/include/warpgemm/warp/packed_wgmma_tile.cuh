// A warpgroup's tile of a product with a packed B, whose rows are the instruction's 64. Both kinds have the form of
// WgmmaTile. GroupShape is the warpgroup's rows of B by its rows of A; a stage is `Repeats` tiles of A, then B's one.
//
// A running instruction still reads its registers. So the instructions of a fragment's 64 k are committed as one batch,
// whose registers are rewritten only when it has finished. By the end of a stage, that has waited for the stage before.
#pragma once

#include <cstdint>

#include "warpgemm/warp/packed_reader.cuh"
#include "warpgemm/warp/wgmma_tile.cuh"

namespace warpgemm::warp {

// By wgmma.sp, which reads the kept values from shared memory.
template <class GroupShape, class Half, class LayoutA, class LayoutB>
class SparseWgmmaTile {
  using Instruction = arch::Wgmma<Shape<64, GroupShape::kN, 32>, Packed<Packing::Sparse, Half>>;
  using Values = typename LayoutB::Values;

 public:
  using Accumulator = warp::Accumulator<float, GroupShape::kM / 64, GroupShape::kN, 64>;
  static constexpr bool kIsSynchronous = false;

  WARPGEMM_DEVICE SparseWgmmaTile(int row, int /*group_size*/)
      : offset_b_(Values::unswizzled(row, 0)), reader_(row + arch::warp_in_group() * 16, arch::lane_id()) {}

  template <int Repeats>
  WARPGEMM_DEVICE void start(Accumulator& acc, arch::SharedAddress stage, bool accumulate) const {
    constexpr int kFragments = Accumulator::kFragments, kWords = Repeats * kFragments;
    // A stage of one batch would drain the tensor cores at each k-tile, so there each instruction is a batch.
    constexpr bool kHalves = kWords == 1;
    const arch::SharedAddress b = stage + Repeats * LayoutA::kBytes;
    const auto tile_a = arch::MatrixDescriptor::at(stage, 0, LayoutA::kLineBytes);
    const auto tile_b = arch::MatrixDescriptor::at(b + offset_b_, 0, Values::kLineBytes);
    std::uint32_t indices[kWords];
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      indices[word] = reader_.load(b, word % kFragments * 64, word / kFragments * 64);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const int fragment = word % kFragments, repeat = word / kFragments;
      const auto begin_batch = [&] {
        arch::wgmma_wait<kHalves ? 1 : kWords - 1>();
        indices[word] = arch::pinned(reader_.unpack(arch::pinned(indices[word])));  // into a register that is now free
        arch::wgmma_fence();
      };
      const auto a = tile_a.advanced(repeat * LayoutA::kBytes);
      const auto values = tile_b.advanced(Values::unswizzled(fragment * 64, repeat * 32));
      begin_batch();
      Instruction::template issue<0>(acc.fragments[fragment].values, values, indices[word], a,
                                     accumulate || repeat > 0);
      if constexpr (kHalves) {
        arch::wgmma_commit();
        begin_batch();
      }
      Instruction::template issue<1>(acc.fragments[fragment].values, values.advanced(Values::unswizzled(0, 16)),
                                     indices[word], a.advanced(LayoutA::unswizzled(0, 32)), true);
      arch::wgmma_commit();
    }
  }

  static WARPGEMM_DEVICE void wait_previous() {}

 private:
  int offset_b_;
  SparseMetadataReader<LayoutB> reader_;
};

// Unpacks one batch's integers while the batch before multiplies. It reads the metadata anew every `Period` k, which
// must not be more than a group.
template <class GroupShape, class Half, class LayoutA, class LayoutB, int Period = packed::kSmallestGroup>
class IntegerWgmmaTile {
  using Instruction = arch::Wgmma<Shape<64, GroupShape::kN, 16>, arch::InRegisters<Half>>;
  using Reader = IntegerReader<Half, LayoutB>;

 public:
  using Accumulator = warp::Accumulator<float, GroupShape::kM / 64, GroupShape::kN, 64>;
  static constexpr bool kIsSynchronous = false;

  WARPGEMM_DEVICE IntegerWgmmaTile(int row, int group_size)
      : reader_(row + arch::warp_in_group() * 16, arch::lane_id()), group_(group_size) {}

  template <int Repeats>
  WARPGEMM_DEVICE void start(Accumulator& acc, arch::SharedAddress stage, bool accumulate) const {
    constexpr int kFragments = Accumulator::kFragments, kBatches = Repeats * kFragments;
    static_assert(kBatches % 2 == 0, "two sets of registers alternate");
    const arch::SharedAddress tile_b = stage + Repeats * LayoutA::kBytes;
    const auto tile_a = arch::MatrixDescriptor::at(stage, 0, LayoutA::kLineBytes);
    const int group_bits = packed::group_bits(Period == packed::kLargestGroup ? Period : group_);

    typename Reader::Loaded loaded[kBatches][2];
    typename Reader::Group groups[kFragments][ceil_div(Repeats * 64, Period)];
    const auto load = [&](int batch) {
      const int fragment = batch % kFragments;
#pragma unroll
      for (int i = 0, k = batch / kFragments * 64; i < 2; ++i, k += 32) {
        loaded[batch][i] = reader_.load(tile_b, fragment * 64, k);
        if (k % Period == 0) groups[fragment][k / Period] = reader_.load_group(tile_b, fragment * 64, k >> group_bits);
      }
    };

    load(0);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int fragment = batch % kFragments, repeat = batch / kFragments;
      if (batch + 1 < kBatches) load(batch + 1);
      arch::wgmma_wait<1>();
      Unpacked b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        arch::pin_registers(loaded[batch][i].words);
        reader_.unpack(b[i], loaded[batch][i], groups[fragment][(repeat * 64 + i * 32) / Period]);
        arch::pin_registers(b[i]);
      }
      arch::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Instruction::issue(acc.fragments[fragment].values, &b[i / 2][i % 2 * 4],
                           tile_a.advanced(repeat * LayoutA::kBytes + LayoutA::unswizzled(0, i * 16)),
                           accumulate || repeat + i > 0);
      }
      arch::wgmma_commit();
    }
  }

  static WARPGEMM_DEVICE void wait_previous() {}

 private:
  Reader reader_;
  int group_;
};

}  // namespace warpgemm::warp
