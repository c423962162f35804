// Puts the columns of 16-bit rows into the order in which a quantized weight keeps its own.
#pragma once

#include <cstdint>

#include "warpgemm/arch/copy.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// Which of the orders a row has: that of the first group to end after it, or else the last.
WARPGEMM_DEVICE int order_of_row(const ColumnPermutation& args, int row) {
  int first = 0;
  for (int last = args.groups - 1; first < last;) {
    const int middle = (first + last) / 2;
    args.ends[middle] > row ? last = middle : first = middle + 1;
  }
  return first;
}

// For the vector at that place of the output.
WARPGEMM_DEVICE Vector<int> sources_of(const ColumnPermutation& args, Position at) {
  return Vector<int>::load(args.orders, {0, order_of_row(args, at.row), at.column}, args.columns);
}

// `read` gives the row's element in a column. A damaged order gives wrong numbers, but reads nothing outside the row.
WARPGEMM_DEVICE void store_permuted(const ColumnPermutation& args, Position at, const Vector<int>& sources, auto read) {
  Vector<std::uint16_t> permuted;
#pragma unroll
  for (int i = 0; i < kVectorElements; ++i)
    permuted.elements[i] = read(static_cast<int>(min(static_cast<unsigned>(sources.elements[i]), args.columns - 1U)));
  permuted.store(args.output, at, args.columns);
}

// For few rows, where latency is all. A thread has one vector, and a block is small so that many SMs share the reads.
struct PermuteVectorsKernel {
  using Params = ColumnPermutation;
  static constexpr int kThreads = 64, kMinBlocks = 8, kSharedBytes = 0, kBlockColumns = kThreads * kVectorElements;

  static cudaError_t launch(const Params& args, const kernel::Queue& queue) {
    const std::int64_t blocks = std::int64_t{args.rows} * ceil_div(args.columns, kBlockColumns);
    return blocks > kMaxExtent ? cudaErrorInvalidValue
                               : kernel::launch<PermuteVectorsKernel>(args, {static_cast<int>(blocks)}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& args, char* /*shared*/) {
    const unsigned of_row = ceil_div(args.columns, kBlockColumns);
    const Position at{0, static_cast<int>(blockIdx.x / of_row),
                      static_cast<int>(blockIdx.x % of_row * kBlockColumns + threadIdx.x * kVectorElements)};
    arch::pdl_release();
    if (at.row == 0 && at.column < args.columns) arch::prefetch_to_l2(args.orders.at<int>(at));
    arch::pdl_wait();
    if (at.column >= args.columns) return;
    store_permuted(args, at, sources_of(args, at),
                   [&](int column) { return *args.input.at<std::uint16_t>({0, at.row, column}); });
  }
};

// For many rows. Scattered reads would take the L1 cache a cycle each, so a block first copies its row into shared
// memory, whose banks serve about ten at once.
template <int Threads>
struct PermuteRowsKernel {
  using Params = ColumnPermutation;
  static constexpr int kThreads = Threads, kMinBlocks = 1024 / Threads, kVectors = 4;
  static constexpr int kMostColumns = kThreads * kVectors * kVectorElements, kSharedBytes = 2 * kMostColumns;

  static bool takes(const Params& args) {
    const Extent extent{1, args.rows, args.columns};
    return args.columns <= kMostColumns && args.columns % kVectorElements == 0 && has_vector_rows(args.input, extent);
  }

  static cudaError_t launch(const Params& args, const kernel::Queue& queue) {
    return kernel::launch<PermuteRowsKernel>(args, {args.rows}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& args, char* shared) {
    const auto each_vector = [&](auto use) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Position at{0, static_cast<int>(blockIdx.x),
                          static_cast<int>((i * kThreads + threadIdx.x) * kVectorElements)};
        if (at.column < args.columns) use(i, at);
      }
    };
    arch::pdl_wait();
    each_vector([&](int /*i*/, Position at) { arch::copy_async(shared + 2 * at.column, *args.input.at<char[2]>(at)); });
    arch::commit_copies();
    Vector<int> sources[kVectors];
    each_vector([&](int i, Position at) { sources[i] = sources_of(args, at); });
    arch::wait_copies<0>();
    __syncthreads();
    each_vector([&](int i, Position at) {
      store_permuted(args, at, sources[i],
                     [&](int column) { return reinterpret_cast<std::uint16_t*>(shared)[column]; });
    });
  }
};

}  // namespace warpgemm::pass
