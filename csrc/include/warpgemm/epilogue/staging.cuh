// The rings of swizzled buffers through which a warp's 16-bit pieces pass between its registers and TMA.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::epilogue {

template <class Piece>
struct StagingBuffer {
  static constexpr int kRowBytes = Piece::kColumns * 2, kBytes = Piece::kRows * kRowBytes;
  static constexpr int kBlocks = Piece::kColumns / 16;  // of 16 x 16, one stmatrix or ldmatrix each
  static_assert(Piece::kSpan == Piece::kColumns, "TMA moves a piece as one box");

  // Where this lane points stmatrix or ldmatrix for a block, so that registers come in the order of a Piece's pairs.
  static WARPGEMM_DEVICE int block_offset(int block) {
    const int lane = arch::lane_id();
    return advance_swizzled<kRowBytes>(swizzle<kRowBytes>(lane % 16 * kRowBytes + lane / 16 * 16), block * 32);
  }
};

template <class Element, class Piece, int Buffers, class Pacing>
class StoreRing {
  using Buffer = StagingBuffer<Piece>;

 public:
  WARPGEMM_DEVICE explicit StoreRing(arch::SharedAddress buffers) : buffers_(buffers) {}

  WARPGEMM_DEVICE void store(const Piece& piece, const CUtensorMap& to, Position at) {
    // The oldest store must have read this buffer before it is rewritten. Only the lane that issued it really waits.
    arch::wait_tma_stores_read<Buffers - 1>();
    __syncwarp();
    const arch::SharedAddress from = buffers_ + slot_ * Buffer::kBytes;
    if (++slot_ == Buffers) slot_ = 0;
#pragma unroll
    for (int block = 0; block < Buffer::kBlocks; ++block) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values = &piece.values[block * 8 + i * 2];
        pairs[i] = ElementTraits<Element>::pack(values[0], values[1]);
      }
      arch::store_matrices(from + Buffer::block_offset(block), pairs);
    }
    arch::fence_for_tma();
    __syncwarp();
    Pacing::pause();
    arch::by_one_lane([&] { arch::tma_store(to, at, from); });
  }

  // Waits until no store reads the buffers. Until then they cannot be loaded into, nor may the block exit.
  static WARPGEMM_DEVICE void drain() { arch::wait_tma_stores_read<0>(); }

 private:
  arch::SharedAddress buffers_;
  int slot_ = 0;
};

// A box of a matrix.
struct Box {
  const CUtensorMap& matrix;
  Position at;
};

// Reads a tile's `Count` boxes in order, `Buffers` ahead. `boxes(i)` is the i-th.
template <class Element, class Piece, int Buffers, int Count, class Pacing>
class LoadRing {
  using Buffer = StagingBuffer<Piece>;

 public:
  // `loaded` has a barrier for each buffer, for one arrival.
  WARPGEMM_DEVICE LoadRing(arch::SharedAddress buffers, arch::Mbarrier loaded) : buffers_(buffers), loaded_(loaded) {}

  // Fills every buffer, and if it `prefetches`, brings the remaining boxes as far as L2.
  template <class Boxes>
  WARPGEMM_DEVICE void start(Boxes boxes, bool prefetches) const {
    arch::fence_for_tma();  // every lane has read the last tile's boxes
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < (prefetches ? Count : min(Count, Buffers)); ++i) {
      arch::by_one_lane([&] { i < Buffers ? load(boxes(i), i) : arch::tma_prefetch(boxes(i).matrix, boxes(i).at); });
    }
  }

  // Calls `use(value's index in the piece, value)` on box i, and refills its buffer with a later one.
  template <class Boxes, class Use>
  WARPGEMM_DEVICE void read(unsigned i, Boxes boxes, Use use) {
    const int slot = static_cast<int>(i % Buffers);
    Pacing::wait(loaded_[slot], parities_ >> slot & 1);
    parities_ ^= 1 << slot;
#pragma unroll
    for (int block = 0; block < Buffer::kBlocks; ++block) {
      std::uint32_t pairs[4];
      arch::load_matrices<false>(pairs, buffers_ + slot * Buffer::kBytes + Buffer::block_offset(block));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = ElementTraits<Element>::unpack(pairs[j]);
        use(block * 8 + j * 2, pair.x);
        use(block * 8 + j * 2 + 1, pair.y);
      }
    }
    if (i + Buffers >= Count) return;
    arch::fence_for_tma();  // every lane has read the buffer before TMA overwrites it
    __syncwarp();
    arch::by_one_lane([&] { load(boxes(i + Buffers), slot); });
  }

 private:
  WARPGEMM_DEVICE void load(Box box, int slot) const {
    loaded_[slot].arrive_expecting(Buffer::kBytes);
    arch::tma_load(buffers_ + slot * Buffer::kBytes, box.matrix, box.at, loaded_[slot]);
  }

  arch::SharedAddress buffers_;
  arch::Mbarrier loaded_;
  int parities_ = 0;  // a bit for each buffer's barrier
};

}  // namespace warpgemm::epilogue
