// Epilogue accesses on Hopper: pieces pass through swizzled buffers in shared memory, and TMA moves them while the warp
// goes on. Each warp has buffers of its own, so it waits for no other.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/arch/tma.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/layout.h"

namespace warpgemm::epilogue {

// The tensor maps of an epilogue's matrices. The `source` is whichever of c and the residual is present.
struct StagedMatrices {
  arch::TensorMap output, preactivation, source;
  bool enabled;

  template <class Piece>
  cudaError_t encode(const Gemm& gemm) {
    enabled = can_stage_epilogue(gemm);
    const auto encode_one = [&](arch::TensorMap& map, const Matrix& matrix) {
      if (!enabled || !matrix) return cudaSuccess;
      return arch::encode_tensor_map(map, matrix, gemm.output_extent(), Piece::kRows, Piece::kColumns);
    };
    if (const cudaError_t error = encode_one(output, gemm.output)) return error;
    if (const cudaError_t error = encode_one(preactivation, gemm.preactivation)) return error;
    return encode_one(source, gemm.c ? gemm.c : gemm.residual);
  }
};

// For 16-bit elements. The warp's `Buffers` buffers form a ring, which serves one pass of the epilogue after another.
template <class Element, class Walk, int Buffers, class Pacing>
class StagedIo {
  using Piece = typename Walk::Piece;
  static constexpr int kRowBytes = Piece::kColumns * 2;
  static constexpr int kBufferBytes = Piece::kRows * kRowBytes;
  static constexpr int kBlocks = Piece::kColumns / 16;  // of 16 x 16, one stmatrix each
  static constexpr int kTileColumns = Walk::Accumulator::kColumns;
  static_assert(Piece::kSpan == Piece::kColumns, "TMA moves a piece as one box");

 public:
  using Result = Element;
  static constexpr int kWarpBytes = Buffers * kBufferBytes;

  // This warp's part of shared memory.
  struct Storage {
    arch::SharedAddress buffers;  // kWarpBytes, aligned to the swizzle's period
    arch::Mbarrier loaded;        // one for each buffer, for one arrival
    float* bias;                  // a tile's columns, shared by the warpgroup
    int group_barrier;            // a named barrier of the warpgroup's own
  };

  WARPGEMM_DEVICE StagedIo(const Gemm& gemm, const StagedMatrices& staged, Storage storage)
      : gemm_(gemm), staged_(staged), storage_(storage) {}

  // Fetches the tile's bias and starts on its source, so that they arrive while the products run.
  WARPGEMM_DEVICE void begin_tile(Position warp_origin) {
    origin_ = warp_origin;
    if (gemm_.bias) fetch_bias();
    if (gemm_.c || (gemm_.residual && !gemm_.preactivation)) start_source();
  }

  WARPGEMM_DEVICE void scale_and_add_bias(Piece& piece, int index) const {
    const float* bias = storage_.bias + Walk::column(index) + Piece::column(arch::lane_id(), 0);
#pragma unroll
    for (int i = 0; i < Piece::kValues; i += 2) {
      const float2 pair = *reinterpret_cast<const float2*>(bias + Piece::column(0, i));
      piece.values[i] = fmaf(gemm_.alpha.as<float>(), piece.values[i], pair.x);
      piece.values[i + 1] = fmaf(gemm_.alpha.as<float>(), piece.values[i + 1], pair.y);
    }
  }

  WARPGEMM_DEVICE void add_c(Piece& piece, int index) { add_source(piece, index, gemm_.beta.as<float>()); }

  WARPGEMM_DEVICE void add_residual(Piece& piece, int index) {
    if (index == 0 && gemm_.preactivation) start_source();  // which had the buffers until now
    add_source(piece, index, 1);
  }

  WARPGEMM_DEVICE void store_preactivation(const Piece& piece, int index) {
    store(piece, index, staged_.preactivation);
  }
  WARPGEMM_DEVICE void store_output(const Piece& piece, int index) { store(piece, index, staged_.output); }

  // Waits until no store reads the buffers. Until then they cannot be loaded into, nor may the block exit.
  static WARPGEMM_DEVICE void drain() { arch::wait_tma_stores_read<0>(); }

 private:
  WARPGEMM_DEVICE arch::SharedAddress buffer(int slot) const { return storage_.buffers + slot * kBufferBytes; }

  WARPGEMM_DEVICE Position box(const arch::TensorMap& matrix, int index) const {
    return matrix.box(Walk::position(origin_, index));
  }

  // Where this lane points stmatrix or ldmatrix for a block, so that registers come in the order of a Piece's pairs.
  static WARPGEMM_DEVICE int block_offset(int block) {
    const int lane = arch::lane_id();
    return advance_swizzled<kRowBytes>(swizzle<kRowBytes>(lane % 16 * kRowBytes + lane / 16 * 16), block * 32);
  }

  WARPGEMM_DEVICE void fetch_bias() const {
    arch::sync_warpgroup(storage_.group_barrier);  // the other warps have finished with the last tile's bias
    constexpr int kEach = ceil_div(kTileColumns, arch::kWarpgroupSize);
    const auto column = [](int i) {
      return i * arch::kWarpgroupSize + static_cast<int>(threadIdx.x % arch::kWarpgroupSize);
    };
    Element values[kEach];  // columns past the edge repeat the last one, and are never stored
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      values[i] = *gemm_.bias.at<Element>({0, 0, min(origin_.column + column(i), gemm_.n - 1)});
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (column(i) < kTileColumns) storage_.bias[column(i)] = widen(values[i]);
    }
    arch::sync_warpgroup(storage_.group_barrier);
  }

  // Fills every buffer, and brings the remaining pieces as far as L2.
  WARPGEMM_DEVICE void start_source() const {
    drain();
#pragma unroll 1
    for (int index = 0; index < Walk::kIterations; ++index) {
      arch::by_one_lane([&] {
        index < Buffers ? load(index, index) : arch::tma_prefetch(staged_.source.map, box(staged_.source, index));
      });
    }
  }

  WARPGEMM_DEVICE void load(int index, int slot) const {
    storage_.loaded[slot].arrive_expecting(kBufferBytes);
    arch::tma_load(buffer(slot), staged_.source.map, box(staged_.source, index), storage_.loaded[slot]);
  }

  // Adds a piece of the source, and refills its buffer with a later one.
  WARPGEMM_DEVICE void add_source(Piece& piece, int index, float scale) {
    const int slot = index % Buffers;
    Pacing::wait(storage_.loaded[slot], load_parities_ >> slot & 1);
    load_parities_ ^= 1 << slot;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      std::uint32_t pairs[4];
      arch::load_matrices<false>(pairs, buffer(slot) + block_offset(block));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = ElementTraits<Element>::unpack(pairs[i]);
        float* values = &piece.values[block * 8 + i * 2];
        values[0] = fmaf(scale, pair.x, values[0]);
        values[1] = fmaf(scale, pair.y, values[1]);
      }
    }
    if (index + Buffers >= Walk::kIterations) return;
    arch::fence_for_tma();  // every lane has read the buffer before TMA overwrites it
    __syncwarp();
    arch::by_one_lane([&] { load(index + Buffers, slot); });
  }

  WARPGEMM_DEVICE void store(const Piece& piece, int index, const arch::TensorMap& to) {
    // The oldest store must have read this buffer before it is rewritten. Only the lane that issued it really waits.
    arch::wait_tma_stores_read<Buffers - 1>();
    __syncwarp();
    const arch::SharedAddress from = buffer(store_slot_);
    if (++store_slot_ == Buffers) store_slot_ = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* values = &piece.values[block * 8 + i * 2];
        pairs[i] = ElementTraits<Element>::pack(values[0], values[1]);
      }
      arch::store_matrices(from + block_offset(block), pairs);
    }
    arch::fence_for_tma();
    __syncwarp();
    Pacing::pause();
    arch::by_one_lane([&] { arch::tma_store(to.map, box(to, index), from); });
  }

  const Gemm& gemm_;
  const StagedMatrices& staged_;
  Storage storage_;
  Position origin_{};
  int store_slot_ = 0;
  int load_parities_ = 0;  // a bit for each buffer's barrier
};

}  // namespace warpgemm::epilogue
