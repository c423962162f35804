// A product whose output is so thin, or so small, that a tile would be nearly empty: a matrix times a vector, or a
// batch of tiny matrices. A few adjacent lanes compute each output as a dot product, straight from global memory. The
// operands may have any strides and alignment, and are never copied.
#pragma once

#include <algorithm>
#include <bit>

#include "warpgemm/epilogue/io/stored_type.cuh"
#include "warpgemm/epilogue/tile.cuh"
#include "warpgemm/kernel/launch.cuh"
#include "warpgemm/scheduler/raster.h"

namespace warpgemm::kernel {

// A subtile is one element.
template <class Element>
struct ScalarIo {
  using Result = Element;

  struct Fragment {
    static constexpr int kValues = 1;
    float values[kValues];
  };

  Position at;

  WARPGEMM_DEVICE void read(const auto& operand, int /*index*/, auto use) const {
    epilogue::with_stored_type<Element>(
        operand, [&]<class Stored>(Stored*) { use(0, widen(*operand.template at<Stored>(at))); });
  }

  WARPGEMM_DEVICE void write(const auto& operand, int /*index*/, const Fragment& fragment) const {
    epilogue::with_stored_type<Element>(
        operand, [&]<class Stored>(Stored*) { assign(*operand.template at<Stored>(at), fragment.values[0]); });
  }
};

template <class Element, epilogue::Epilogue EpilogueType>
class DotProductKernel {
 public:
  using Epilogue = EpilogueType;
  using Arguments = SplitK;
  static constexpr int kThreads = 256, kMinBlocks = 4, kSharedBytes = 0;

  struct Params {
    Problem problem;
    Epilogue epilogue;
    scheduler::Divisor per_matrix,
        shorter_side;  // adjacent outputs run along the shorter side, and share the larger operand
    unsigned outputs;
    int lane_bits;
    bool has_vectors;
  };

  static cudaError_t launch(const Problem& problem, const Epilogue& epilogue, const Queue& queue, SplitK split = {}) {
    const std::int64_t per_matrix = std::int64_t{problem.m} * problem.n;
    if (split.parts() > 1 || per_matrix > kMaxExtent || per_matrix * problem.batch > kMaxExtent)
      return cudaErrorInvalidValue;
    const std::int64_t outputs = per_matrix * problem.batch;
    if (problem.has_terms_or_stack()) return cudaErrorInvalidValue;
    const auto has_vectors = [&](const Matrix& a, const Matrix& b) {
      return !a || (has_vector_rows(a, problem.a_extent()) && has_vector_rows(b, problem.b_extent()));
    };
    // Each lane takes at least 32 terms.
    const int lane_bits = std::bit_width(static_cast<unsigned>(std::clamp(problem.k / 32, 1, kWarpSize))) - 1;
    return kernel::launch<DotProductKernel>(
        {.problem = problem,
         .epilogue = epilogue,
         .per_matrix = scheduler::Divisor(per_matrix),
         .shorter_side = scheduler::Divisor(std::min(problem.m, problem.n)),
         .outputs = static_cast<unsigned>(outputs),
         .lane_bits = lane_bits,
         .has_vectors = problem.k % kVectorElements == 0 && has_vectors(problem.a, problem.b) &&
                        has_vectors(problem.a2, problem.b2)},
        {.blocks = static_cast<int>(ceil_div<std::int64_t>(outputs, kThreads >> lane_bits))}, queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* /*shared*/) {
    const Problem& problem = params.problem;
    const int lanes = 1 << params.lane_bits, lane = static_cast<int>(threadIdx.x) & (lanes - 1);
    // Lanes past the last output repeat it, since they take part in the shuffles.
    const unsigned own = blockIdx.x * (kThreads >> params.lane_bits) + (threadIdx.x >> params.lane_bits);
    unsigned index = min(own, params.outputs - 1);
    const int batch = params.per_matrix.divide(index), along = params.shorter_side.divide(index), across = index;
    ScalarIo<Element> io{problem.m < problem.n ? Position{batch, across, along} : Position{batch, along, across}};

    arch::pdl_wait();
    float acc = 0;
#pragma unroll 1
    for (int segment = 0; segment < problem.k_segments(); ++segment) {
      const Matrix &a = segment == 0 ? problem.a : problem.a2, &b = segment == 0 ? problem.b : problem.b2;
      acc += params.has_vectors ? by_vectors(a, b, io.at, problem.k, lane, lanes)
                                : by_elements(a, b, io.at, problem.k, lane, lanes);
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) acc += __shfl_xor_sync(~0U, acc, distance);
    if (lane != 0 || own >= params.outputs) return;

    epilogue::LoopedTile<ScalarIo<Element>, 1> tile(0, io);
    tile.fragments[0].values[0] = acc;
    params.epilogue.apply(tile);
  }

 private:
  static constexpr int kVectorElements = kVectorBytes / sizeof(Element);

  struct alignas(kVectorBytes) Pairs {
    std::uint32_t words[4];
  };

  // These two give one lane's part of the sum. They load a whole batch of terms before they use the first.
  static WARPGEMM_DEVICE float by_vectors(const Matrix& a, const Matrix& b, Position at, int k, int lane, int lanes) {
    constexpr int kBatch = 4;
    const auto* from_a = reinterpret_cast<const Pairs*>(a.at<Element>({at.batch, at.row, 0}));
    const auto* from_b = reinterpret_cast<const Pairs*>(b.at<Element>({at.batch, at.column, 0}));
    const int vectors = k / kVectorElements;
    float acc = 0;
#pragma unroll 1
    for (int first = lane; first < vectors; first += kBatch * lanes) {
      Pairs of_a[kBatch] = {}, of_b[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int index = first + i * lanes; index < vectors) of_a[i] = from_a[index], of_b[i] = from_b[index];
      }
#pragma unroll
      for (int i = 0; i < kBatch * 4; ++i) {
        const float2 x = ElementTraits<Element>::unpack(of_a[i / 4].words[i % 4]);
        const float2 y = ElementTraits<Element>::unpack(of_b[i / 4].words[i % 4]);
        acc = fmaf(x.y, y.y, fmaf(x.x, y.x, acc));
      }
    }
    return acc;
  }

  static WARPGEMM_DEVICE float by_elements(const Matrix& a, const Matrix& b, Position at, int k, int lane, int lanes) {
    constexpr int kBatch = 16;
    const Element *from_a = a.at<Element>({at.batch, at.row, lane}),
                  *from_b = b.at<Element>({at.batch, at.column, lane});
    const std::int64_t step_a = lanes * a.column_stride, step_b = lanes * b.column_stride;
    float acc = 0;
    int left = k - lane;
#pragma unroll 1
    for (; left > (kBatch - 1) * lanes; left -= kBatch * lanes) {
      Element of_a[kBatch], of_b[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from_a += step_a, from_b += step_b) of_a[i] = *from_a, of_b[i] = *from_b;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) acc = fmaf(widen(of_a[i]), widen(of_b[i]), acc);
    }
#pragma unroll 4
    for (; left > 0; left -= lanes, from_a += step_a, from_b += step_b) acc = fmaf(widen(*from_a), widen(*from_b), acc);
    return acc;
  }
};

}  // namespace warpgemm::kernel
