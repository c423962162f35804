// The circular, swizzled buffers through which 16-bit subtiles pass between registers and TMA.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::epilogue {

// A team is the warps that fill a buffer together. This one is a single warp, which waits for no other.
template <class FragmentType>
struct WarpTeam {
  using Fragment = FragmentType;
  static constexpr bool kTransposes = false;
  static constexpr int kWarps = 1, kBoxRows = Fragment::kRows, kBoxColumns = Fragment::kColumns;

  WARPGEMM_DEVICE explicit WarpTeam(int /*group_barrier*/) {}

  // Where this lane points stmatrix or ldmatrix for a block of 16 x 16, so that registers come in the order of a
  // Fragment's pairs.
  static WARPGEMM_DEVICE int block_offset(int block) {
    constexpr int kRowBytes = kBoxColumns * 2;
    const int lane = arch::lane_id();
    return advance_swizzled<kRowBytes>(swizzle<kRowBytes>(lane % 16 * kRowBytes + lane / 16 * 16), block * 32);
  }

  static WARPGEMM_DEVICE Position box(Position subtile) { return subtile; }
  WARPGEMM_DEVICE void sync() const { __syncwarp(); }

  template <class Action>
  WARPGEMM_DEVICE void by_one_thread(Action action) const {
    arch::by_one_lane(action);
  }
};

// For a transposed accumulator. A warp has only 32 bytes of each of the matrix's rows, so four make up a line.
template <class FragmentType>
class TransposingTeam {
 public:
  using Fragment = FragmentType;
  static constexpr bool kTransposes = true;
  static constexpr int kWarps = arch::kWarpgroupWarps, kBoxRows = Fragment::kColumns,
                       kBoxColumns = kWarps * Fragment::kRows;

  WARPGEMM_DEVICE explicit TransposingTeam(int group_barrier)
      : barrier_(group_barrier), is_first_warp_(arch::warp_id() % kWarps == 0) {}

  static WARPGEMM_DEVICE int block_offset(int block) {
    const int lane = arch::lane_id(), warp = arch::warp_in_group();
    return swizzle<128>((lane / 16 * 8 + lane % 8) * 128 + warp * 32 + lane / 8 % 2 * 16) + block * 16 * 128;
  }

  // Of the first warp's subtile.
  static WARPGEMM_DEVICE Position box(Position subtile) { return subtile.transposed(); }
  WARPGEMM_DEVICE void sync() const { arch::sync_threads<arch::kWarpgroupSize>(barrier_); }

  template <class Action>
  WARPGEMM_DEVICE void by_one_thread(Action action) const {
    if (is_first_warp_) arch::by_one_lane(action);
  }

 private:
  int barrier_;
  bool is_first_warp_;
};

template <class Team>
struct StagingBuffer {
  static constexpr int kBytes = Team::kBoxRows * Team::kBoxColumns * 2, kBlocks = Team::Fragment::kColumns / 16;
  static_assert(Team::Fragment::kSpan == Team::Fragment::kColumns, "TMA moves a subtile as one box");
};

template <class Element, class Team, int Buffers, class Delays>
class StoreBuffers {
  using Buffer = StagingBuffer<Team>;

 public:
  WARPGEMM_DEVICE StoreBuffers(Team team, arch::SharedAddress buffers) : team_(team), buffers_(buffers) {}

  WARPGEMM_DEVICE void store(const typename Team::Fragment& subtile, const CUtensorMap& to, Position at) {
    // The oldest store must have read a buffer before it is rewritten. Only the lane that issued it really waits. A
    // team of several warps waits for the next buffer instead, below, where it has a barrier anyway.
    if constexpr (Team::kWarps == 1) {
      arch::wait_tma_stores_read<Buffers - 1>();
      team_.sync();
    }
    const arch::SharedAddress from = buffers_ + slot_ * Buffer::kBytes;
    if (++slot_ == Buffers) slot_ = 0;
#pragma unroll
    for (int block = 0; block < Buffer::kBlocks; ++block) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values = &subtile.values[block * 8 + i * 2];
        pairs[i] = ElementTraits<Element>::pack(values[0], values[1]);
      }
      arch::store_matrices<Team::kTransposes>(from + Team::block_offset(block), pairs);
    }
    if constexpr (Team::kWarps > 1) arch::wait_tma_stores_read<Buffers - 2>();
    arch::fence_for_tma();
    team_.sync();
    Delays::pause();
    team_.by_one_thread([&] { arch::tma_store(to, Team::box(at), from); });
  }

  // Waits until no store reads the buffers. Until then they cannot be loaded into, nor may the block exit.
  static WARPGEMM_DEVICE void drain() { arch::wait_tma_stores_read<0>(); }

 private:
  Team team_;
  arch::SharedAddress buffers_;
  int slot_ = 0;
};

// A box of a matrix.
struct Box {
  const CUtensorMap& matrix;
  Position at;
};

// Reads a tile's `count` boxes in order, `Buffers` ahead. `boxes(i)` is the i-th.
template <class Element, class Team, int Buffers, class Delays>
class LoadBuffers {
  using Buffer = StagingBuffer<Team>;

 public:
  // `loaded` has a barrier for each buffer, for one arrival.
  WARPGEMM_DEVICE LoadBuffers(Team team, arch::SharedAddress buffers, arch::Mbarrier loaded)
      : team_(team), buffers_(buffers), loaded_(loaded) {}

  // Fills every buffer. With `prefetches`, it also prefetches the remaining boxes into L2.
  template <class Boxes>
  WARPGEMM_DEVICE void start(Boxes boxes, int count, bool prefetches) const {
    arch::fence_for_tma();  // every lane has read the last tile's boxes
    team_.sync();
#pragma unroll 1
    for (int i = 0; i < (prefetches ? count : min(count, Buffers)); ++i) {
      team_.by_one_thread([&] { i < Buffers ? load(boxes(i), i) : arch::tma_prefetch(boxes(i).matrix, boxes(i).at); });
    }
  }

  // Calls `use(value's index in the fragment, value)` on box i if it `is_needed`, and refills its buffer.
  template <class Boxes, class Use>
  WARPGEMM_DEVICE void read(unsigned i, Boxes boxes, int count, Use use, bool is_needed = true) {
    const int slot = static_cast<int>(i % Buffers);
    Delays::wait(loaded_[slot], parities_ >> slot & 1);
    parities_ ^= 1 << slot;
    if (is_needed) unpack(buffers_ + slot * Buffer::kBytes, use);
    if (static_cast<int>(i) + Buffers >= count) return;
    arch::fence_for_tma();  // every lane has read the buffer before TMA overwrites it
    team_.sync();
    team_.by_one_thread([&] { load(boxes(i + Buffers), slot); });
  }

 private:
  static WARPGEMM_DEVICE void unpack(arch::SharedAddress buffer, auto use) {
#pragma unroll
    for (int block = 0; block < Buffer::kBlocks; ++block) {
      std::uint32_t pairs[4];
      arch::load_matrices<Team::kTransposes>(pairs, buffer + Team::block_offset(block));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = ElementTraits<Element>::unpack(pairs[j]);
        use(block * 8 + j * 2, pair.x);
        use(block * 8 + j * 2 + 1, pair.y);
      }
    }
  }

  WARPGEMM_DEVICE void load(Box box, int slot) const {
    loaded_[slot].arrive_expecting(Buffer::kBytes);
    arch::tma_load(buffers_ + slot * Buffer::kBytes, box.matrix, box.at, loaded_[slot]);
  }

  Team team_;
  arch::SharedAddress buffers_;
  arch::Mbarrier loaded_;
  int parities_ = 0;  // a bit for each buffer's barrier
};

}  // namespace warpgemm::epilogue
