// Quantizes rows to 8 bits, with a scale for each row or for each block of its columns: finds their largest magnitude,
// then divides and rounds. With `Gates`, what it quantizes is a gated layer's result, which so never reaches memory.
#pragma once

#include "warpgemm/epilogue/activation.h"
#include "warpgemm/pass/eight_bits.cuh"
#include "warpgemm/pass/strided_grid.cuh"

namespace warpgemm::pass {

// One vector of the input. Loading and gating are two steps, so that several loads can be in flight.
template <class Element, bool Gates>
struct QuantizedSource {
  using Values = Vector<Element>;
  Values values, up;

  static WARPGEMM_DEVICE bool is_whole(const RowQuantization& args, Position at) {
    return Values::is_whole(args.values, at, args.columns) && (!Gates || Values::is_whole(args.up, at, args.columns));
  }

  template <bool IsWhole>
  static WARPGEMM_DEVICE QuantizedSource load(const RowQuantization& args, Position at) {
    const auto from = [&](const Matrix& matrix) {
      return IsWhole ? Values::load_whole(matrix, at) : Values::load(matrix, at, args.columns);
    };
    return {from(args.values), Gates ? from(args.up) : Values{}};
  }

  // Rounded as if it had been stored.
  WARPGEMM_DEVICE Values gated(Activation activation) const {
    if constexpr (!Gates) {
      return values;
    } else {
      float products[kVectorElements];
      epilogue::with_activation<epilogue::MathFor<Element>>(activation, [&](auto functor) {
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i)
          products[i] = functor.forward(widen(values.elements[i])) * widen(up.elements[i]);
      });
      return Values::rounded(products);
    }
  }
};

// A row has `RowThreads`: a warp, or else the whole block.
template <class Element, bool Gates, int RowThreads>
struct QuantizeRowsKernel {
  using Params = RowQuantization;
  static constexpr int kThreads = RowThreads == kWarpSize ? 256 : RowThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kMinBlocks = 2, kSharedBytes = kWarps * sizeof(unsigned);

  static constexpr int kHeld = 4, kHeldColumns = kHeld * RowThreads * kVectorElements;

  static cudaError_t launch(const RowQuantization& args, const kernel::Queue& queue) {
    return kernel::launch<QuantizeRowsKernel>(args, {ceil_div(args.rows, kThreads / RowThreads)}, queue);
  }

  static WARPGEMM_DEVICE void run(const RowQuantization& args, char* shared) {
    arch::pdl_release();
    arch::pdl_wait();
    const auto row = static_cast<int>(blockIdx.x * (kThreads / RowThreads) + threadIdx.x / RowThreads);
    if (row >= args.rows) return;

    // The first vectors of an aligned row are loaded together, and stay in registers. The rest are read twice.
    const auto place = [&](unsigned i) {
      return Position{0, row, static_cast<int>((i * RowThreads + threadIdx.x % RowThreads) * kVectorElements)};
    };
    const bool holds = Source::is_whole(args, {0, row, 0}) && args.columns % kVectorElements == 0;
    const auto is_held = [&](int i) { return holds && place(i).column < args.columns; };
    Source held[kHeld];
    constexpr int kAtOnce = Gates ? kHeld / 2 : kHeld;  // as registers allow
#pragma unroll
    for (int first = 0; first < kHeld; first += kAtOnce) {
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        if (is_held(i)) held[i] = Source::template load<true>(args, place(i));
      }
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        if (is_held(i)) held[i].values = held[i].gated(args.activation);
      }
    }
    const auto each_vector = [&](auto use) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (is_held(i)) use(place(i), held[i].values);
      }
#pragma unroll 1
      for (unsigned i = holds ? kHeld : 0; static_cast<unsigned>(place(i).column) < args.columns; ++i)
        use(place(i), Source::template load<false>(args, place(i)).gated(args.activation));
    };

    unsigned largest = 0;
    each_vector([&](Position /*at*/, const Values& values) { largest = max(largest, largest_magnitude(values)); });
    const Quantizer quantizer(args.quantized, largest_of_row(largest, reinterpret_cast<unsigned*>(shared)));
    each_vector([&](Position at, const Values& values) { quantizer.store(values, at, args.columns); });
  }

 private:
  using Source = QuantizedSource<Element, Gates>;
  using Values = Vector<Element>;

  static WARPGEMM_DEVICE unsigned largest_of_row(unsigned own, unsigned* of_warps) {
    own = largest_over_lanes(own, kWarpSize);
    if constexpr (RowThreads > kWarpSize) {
      if (arch::lane_id() == 0) of_warps[threadIdx.x / kWarpSize] = own;
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) own = max(own, of_warps[warp]);
    }
    return own;
  }
};

// A thread for each vector, and so half a warp for each block of columns.
template <class Element, bool Gates>
struct QuantizeBlocksKernel : StridedGrid {
  using Params = RowQuantization;
  static constexpr int kMinBlocks = 4;

  static cudaError_t launch(const RowQuantization& args, const kernel::Queue& queue) {
    const std::int64_t blocks = std::int64_t{args.rows} * ceil_div(args.columns, packed::kScaledBlock);
    return kernel::launch<QuantizeBlocksKernel>(args, grid_for(blocks * kBlockLanes), queue);
  }

  static WARPGEMM_DEVICE void run(const RowQuantization& args, char* /*shared*/) {
    const auto block = static_cast<unsigned>(first_item() / kBlockLanes);
    const unsigned of_row = ceil_div(args.columns, packed::kScaledBlock);
    const Position at{0, static_cast<int>(block / of_row),
                      static_cast<int>((block % of_row * kBlockLanes + threadIdx.x % kBlockLanes) * kVectorElements)};
    const bool is_inside = at.row < args.rows && at.column < args.columns;
    arch::pdl_release();
    arch::pdl_wait();
    Vector<Element> values{};
    if (is_inside) values = QuantizedSource<Element, Gates>::template load<false>(args, at).gated(args.activation);
    const Quantizer quantizer(args.quantized, largest_over_lanes(largest_magnitude(values), kBlockLanes));
    if (is_inside) quantizer.store(values, at, args.columns);
  }
};

}  // namespace warpgemm::pass
