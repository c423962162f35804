// The multistage main loop's loaders, with which a block's threads fill an operand's tile in shared memory themselves.
#pragma once

#include <algorithm>
#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/core/layout.h"
#include "warpgemm/core/problem.h"

namespace warpgemm::mainloop {

// A loader starts at a tile's first k-tile and loads the next one at each call, with zeros for whatever lies outside
// the operand. The template argument `true` promises that the k-tile lies inside, and spares the bounds checks.
template <class Type>
concept ThreadLoader = requires(Type loader, char* tile) { loader.template load_next<true>(tile); };

// By cp.async, for an operand with vector rows along the layout's major dimension. A thread copies the same 16 bytes of
// every few lines, where a line is a run of contiguous elements: a row if K-major, else one k of all rows.
template <class Layout, int Threads>
class VectorLoader {
  static constexpr bool kAlongK = Layout::kMajor == Major::K;
  static constexpr int kElements = kVectorBytes / Layout::kElementBytes;
  static constexpr int kThreadsPerLine = (kAlongK ? Layout::kTileK : Layout::kRows) / kElements;
  static constexpr int kLines = kAlongK ? Layout::kRows : Layout::kTileK;
  static constexpr int kLinesPerPass = Threads / kThreadsPerLine;
  static_assert(Threads % kThreadsPerLine == 0 && kLines % kLinesPerPass == 0);
  static_assert(kLinesPerPass % 8 == 0, "a thread's lines all have the same swizzle");

 public:
  // `tile` is the batch, first row and first k; `k_extent` is how much of K there is from there.
  WARPGEMM_DEVICE VectorLoader(const Matrix& operand, Position tile, int rows, int k_extent) {
    const int line = static_cast<int>(threadIdx.x / kThreadsPerLine);
    const int along = static_cast<int>(threadIdx.x % kThreadsPerLine) * kElements;
    const int row = kAlongK ? line : along, k = kAlongK ? along : line;
    const std::int64_t line_stride = kAlongK ? operand.row_stride : operand.column_stride;
    from_ = *operand.at<char[Layout::kElementBytes]>({tile.batch, tile.row + row, tile.column + k});
    pass_bytes_ = line_stride * (kLinesPerPass * Layout::kElementBytes);
    offset_ = Layout::offset(row, k);
    rows_left_ = rows - tile.row - row;
    k_left_ = k_extent - k;
  }

  template <bool IsWhole>
  WARPGEMM_DEVICE void load_next(char* tile) {
    char* const to = tile + offset_;
    const char* from = from_;
    if constexpr (IsWhole) {
#pragma unroll
      for (int line = 0; line < kLines; line += kLinesPerPass, from += pass_bytes_) {
        arch::copy_async(to + line * Layout::kPitchBytes, from);
      }
    } else {
      const int lines_left = kAlongK ? rows_left_ : k_left_;
      const int valid_bytes = min(max(kAlongK ? k_left_ : rows_left_, 0), kElements) * Layout::kElementBytes;
#pragma unroll 1  // unrolled, its addresses and conditions would not fit beside the largest accumulators
      for (int line = 0; line < kLines; line += kLinesPerPass, from += pass_bytes_) {
        arch::copy_async(to + line * Layout::kPitchBytes, from, line < lines_left ? valid_bytes : 0);
      }
    }
    from_ = kAlongK ? from_ + Layout::kLineBytes : from;
    k_left_ -= Layout::kTileK;
  }

 private:
  const char* from_;
  std::int64_t pass_bytes_;
  int offset_, rows_left_, k_left_;  // from this thread's first element
};

// By cp.async, for a 16-bit MN-major operand whose lines are aligned only to 4 bytes, such as the activations of a
// layer with 100 features in its weight's gradient. A warp copies 128 bytes of one line at a time.
template <class Layout, int Threads>
class WordLoader {
  static constexpr int kWarps = Threads / kWarpSize;
  static_assert(Layout::kMajor == Major::MN && Layout::kElementBytes == 2 && Layout::kLineElements == 2 * kWarpSize);
  static_assert(kWarps % 8 == 0, "a thread's lines all have the same swizzle");

 public:
  WARPGEMM_DEVICE WordLoader(const Matrix& operand, Position tile, int rows, int k_extent)
      : from_(operand.at<std::uint16_t>({tile.batch, tile.row + row(), tile.column + first_k()})),
        pass_stride_(operand.column_stride * kWarps),
        rows_left_(rows - tile.row - row()),
        k_left_(k_extent - first_k()) {}

  template <bool IsWhole>
  WARPGEMM_DEVICE void load_next(char* tile) {
    char* const to = tile + Layout::offset(row(), first_k());
#pragma unroll
    for (int k = 0; k < Layout::kTileK; k += kWarps, from_ += pass_stride_) {
#pragma unroll
      for (int rows = 0; rows < Layout::kRows; rows += Layout::kLineElements) {
        const int elements = IsWhole ? 2 : (k < k_left_ ? min(max(rows_left_ - rows, 0), 2) : 0);
        arch::copy_word_async(arch::shared_address(to + Layout::unswizzled(rows, k)), from_ + rows, 2 * elements);
      }
    }
    k_left_ -= Layout::kTileK;
  }

 private:
  static WARPGEMM_DEVICE int row() { return 2 * arch::lane_id(); }
  static WARPGEMM_DEVICE int first_k() { return static_cast<int>(threadIdx.x / kWarpSize); }

  const std::uint16_t* from_;
  std::int64_t pass_stride_;
  int rows_left_, k_left_;  // from this thread's first element
};

// Element by element, for a 16-bit operand with any strides and alignment. A thread takes one k of every few rows.
template <class Layout, int Threads>
class UnalignedLoader {
  static constexpr int kRowsPerPass = Threads / Layout::kTileK, kPasses = Layout::kRows / kRowsPerPass;
  static_assert(Layout::kElementBytes == 2 && Threads % Layout::kTileK == 0 && Layout::kRows % kRowsPerPass == 0);

 public:
  WARPGEMM_DEVICE UnalignedLoader(const Matrix& operand, Position tile, int rows, int k_extent)
      : operand_(operand),
        from_(operand.at<std::uint16_t>({tile.batch, tile.row + row(), tile.column + k()})),
        rows_left_(rows - tile.row - row()),
        k_left_(k_extent - k()) {}

  template <bool IsWhole>
  WARPGEMM_DEVICE void load_next(char* tile) {
    std::uint16_t elements[kPasses];  // all the loads are in flight before the first store waits for one
    const std::uint16_t* from = from_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, from += kRowsPerPass * operand_.row_stride) {
      elements[pass] = pass * kRowsPerPass < rows_left_ && k_left_ > 0 ? *from : 0;
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      *reinterpret_cast<std::uint16_t*>(tile + Layout::offset(row() + pass * kRowsPerPass, k())) = elements[pass];
    }
    from_ += Layout::kTileK * operand_.column_stride;
    k_left_ -= Layout::kTileK;
  }

 private:
  static WARPGEMM_DEVICE int row() { return static_cast<int>(threadIdx.x / Layout::kTileK); }
  static WARPGEMM_DEVICE int k() { return static_cast<int>(threadIdx.x % Layout::kTileK); }

  const Matrix& operand_;
  const std::uint16_t* from_;
  int rows_left_, k_left_;
};

// A packed tile's values and metadata, from the first k. A thread copies one vector of the metadata of each k-tile.
template <class Layout, int Threads>
class PackedLoader {
  static constexpr int kVectorWords = kVectorBytes / std::max(Layout::kWordBytes, 1);
  static constexpr int kPerLine = Layout::kRows / kVectorWords;
  static constexpr int kVectors = Layout::kWordBytes > 0 ? Layout::kMostGroups * kPerLine : 0;
  static_assert(kVectors <= Threads);

  // A k-tile may be a part of a group, so the tile has a line for each of the smallest.
  static constexpr int kLineK = Layout::kTileK / Layout::kMostGroups;

 public:
  WARPGEMM_DEVICE PackedLoader(const Problem& problem, Position first, int metadata)
      : values_(problem.b, first, problem.n, packed::value_count(Layout::kPacking, problem.k)),
        problem_(problem),
        metadata_(metadata),
        row_(first.row + row()),
        k_(line() * kLineK) {}

  template <bool IsWhole>
  WARPGEMM_DEVICE void load_next(char* tile) {
    values_.template load_next<IsWhole>(tile);
    if constexpr (kVectors > 0) {
      const char* words =
          *problem_.metadata.at<char[Layout::kWordBytes]>({metadata_, k_ >> packed::group_bits(problem_.group), row_});
      if (threadIdx.x < kVectors)
        arch::copy_async(tile + Layout::word_offset(row(), line()), words,
                         row_ < problem_.n && k_ < problem_.k ? kVectorBytes : 0);
      k_ += Layout::kTileK;
    }
  }

 private:
  static WARPGEMM_DEVICE int row() { return static_cast<int>(threadIdx.x % kPerLine * kVectorWords); }
  static WARPGEMM_DEVICE int line() { return static_cast<int>(threadIdx.x / kPerLine); }

  VectorLoader<typename Layout::Values, Threads> values_;
  const Problem& problem_;
  int metadata_, row_, k_;
};

// For two accumulators: half of the tile's rows come from b, and half from b2.
template <class Loader, int HalfBytes>
struct HalvesLoader {
  Loader first, second;

  template <bool IsWhole>
  WARPGEMM_DEVICE void load_next(char* tile) {
    first.template load_next<IsWhole>(tile);
    second.template load_next<IsWhole>(tile + HalfBytes);
  }
};

}  // namespace warpgemm::mainloop
