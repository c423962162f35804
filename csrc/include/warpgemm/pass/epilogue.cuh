// Applies an epilogue to an accumulator that is already in memory. That ends a workspace split-K, follows a product
// that is ATen's, and serves the types for which no product has the epilogue.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/io/stored_type.cuh"
#include "warpgemm/epilogue/linear.h"
#include "warpgemm/epilogue/tile.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/strided_grid.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

// A subtile is one thread's vector of a row. `IsAligned` promises that every operand's rows are whole vectors.
template <class Element, bool IsAligned>
struct VectorIo {
  using Result = Element;

  struct Fragment {
    static constexpr int kValues = kVectorElements;
    AccOf<Element> values[kValues];

    static WARPGEMM_DEVICE constexpr int column(int /*lane*/, int i) { return i; }
  };

  // The adjacent lanes that hold one run of a row reduction.
  static constexpr int kRunLanes = epilogue::kReducedColumns / kVectorElements;

  Position at;
  int columns;

  WARPGEMM_DEVICE bool is_inside(int /*index*/) const { return at.column < columns; }
  WARPGEMM_DEVICE int first_column(int /*index*/) const { return at.column; }

  template <class Stored>
  WARPGEMM_DEVICE Stored* address_in(const Matrix& matrix) const {
    return IsAligned ? matrix.row_start<Stored>(at.row) + at.column : matrix.at<Stored>(at);
  }

  template <class Stored>
  WARPGEMM_DEVICE Vector<Stored> load(const Matrix& matrix, int part = 0) const {
    if constexpr (IsAligned) return Vector<Stored>::load_if(is_inside(0), address_in<Stored>(matrix));
    return Vector<Stored>::load(matrix, {part, at.row, at.column}, columns);
  }

  // An epilogue reads its inputs one after another, each behind a branch. This lets their latencies overlap.
  template <class Operand>
  WARPGEMM_DEVICE void prefetch(const Operand& operand) const {
    if constexpr (Operand::kKind == epilogue::OperandKind::TileInput) {
      if (operand && is_inside(0))
        epilogue::with_stored_type<Element>(
            operand, [&]<class Stored>(Stored*) { arch::prefetch_to_l2(address_in<Stored>(operand)); });
    }
  }

  template <class Operand>
  WARPGEMM_DEVICE void read(const Operand& operand, int /*index*/, auto use) const {
    epilogue::with_stored_type<Element>(operand, [&]<class Stored>(Stored*) {
      if constexpr (Operand::kKind == epilogue::OperandKind::PerRow) {
        const auto value = widen(*operand.template row_start<Stored>(at.row));
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) use(i, value);
      } else {
        const auto vector = load<Stored>(operand);
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) use(i, widen(vector.elements[i]));
      }
    });
  }

  // Only for a reduction whose partial results are plain numbers.
  template <class Reduction>
  WARPGEMM_DEVICE void reduce_rows(const Reduction& to, int /*index*/, const Fragment& fragment, auto function) const {
    using Reduce = typename Reduction::Function;
    AccOf<Element> partial = Reduce::kIdentity;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i)
      partial = at.column + i < columns ? Reduce()(partial, function(fragment.values[i])) : partial;
    const unsigned lanes = ((1U << kRunLanes) - 1) << (arch::lane_id() / kRunLanes * kRunLanes);
#pragma unroll
    for (int distance = 1; distance < kRunLanes; distance *= 2)
      partial = Reduce()(partial, __shfl_xor_sync(lanes, partial, distance));
    if (at.column % epilogue::kReducedColumns == 0)
      *to.template at<AccOf<Element>>({0, at.row, at.column / epilogue::kReducedColumns}) = partial;
  }

  WARPGEMM_DEVICE void write(const auto& operand, int /*index*/, const Fragment& fragment) const {
    epilogue::with_stored_type<Element>(operand, [&]<class Stored>(Stored*) {
      const auto vector = Vector<Stored>::rounded(fragment.values);
      if (!IsAligned) return vector.store(operand, at, columns);
      if (is_inside(0)) vector.store_whole(address_in<Stored>(operand));
    });
  }
};

// `Element` is the type of the results, and `Stored` that of the accumulator in memory.
//
// A 16-bit vector leaves a thread about 300 instructions before memory would wait for it, and an activation takes half
// of those. So there is an aligned form, without the checks, the loop and the 64-bit division.
template <class Element, class Stored, epilogue::Epilogue Epilogue, bool IsAligned = false>
struct EpiloguePass : StridedGrid {
  static constexpr int kMinBlocks = sizeof(Element) == 8 ? 1 : (IsAligned ? 4 : 2);

  struct Params {
    StoredAccumulator acc;
    Epilogue epilogue;
  };

  static cudaError_t launch(const StoredAccumulator& acc, const Epilogue& epilogue, const kernel::Queue& queue) {
    if constexpr (sizeof(Stored) == 2 && !IsAligned) {
      if (is_aligned(acc, epilogue)) return EpiloguePass<Element, Stored, Epilogue, true>::launch(acc, epilogue, queue);
    }
    return kernel::launch<EpiloguePass>({acc, epilogue}, grid_for(vectors(acc.extent) * lanes(acc.extent)), queue);
  }

  static WARPGEMM_DEVICE void run(const Params& params, char* /*shared*/) {
    if constexpr (Epilogue::kAccumulators == 2) arch::pdl_release();  // a down layer follows
    arch::pdl_wait();
    const Extent extent = params.acc.extent;
    if constexpr (IsAligned) {
      if (first_item() < vectors(extent)) apply(params, static_cast<unsigned>(first_item()));
    } else {
      const int shift = lanes(extent) > 1 ? kSharingBits : 0;
      for (std::int64_t i = first_item() >> shift; i < vectors(extent); i += item_stride() >> shift) apply(params, i);
    }
  }

 private:
  using Io = VectorIo<Element, IsAligned>;

  // One load for each thread is too little to keep memory busy, so those threads also prefetch for a later block.
  static constexpr bool kHasOneInput =
      Epilogue::kAccumulators == 1 && Epilogue::Operands::count(epilogue::OperandKind::TileInput) == 0;
  static constexpr int kVectorsAhead = 1 << 17;

  static bool is_aligned(const StoredAccumulator& acc, const Epilogue& epilogue) {
    const auto has_vectors = [&](const Matrix& matrix) { return !matrix || has_vector_rows(matrix, acc.extent); };
    bool is = acc.extent.columns % kVectorElements == 0 && vectors(acc.extent) <= kMaxExtent &&
              has_vectors(acc.first) && has_vectors(acc.second);
    Epilogue::Operands::for_each(epilogue, [&]<class Operand>(const Operand& operand) {
      if (Operand::kIsTile || Operand::kKind == epilogue::OperandKind::PerColumn) is = is && has_vectors(operand);
    });
    return is;
  }

  static WARPGEMM_DEVICE void apply(const Params& params, auto vector) {
    const Extent extent = params.acc.extent;
    const int per_row = vectors_a_row(extent);
    Io io{{0, static_cast<int>(vector / per_row), static_cast<int>(vector % per_row) * kVectorElements},
          extent.columns};
    Epilogue::Operands::unpack(params.epilogue, [&](const auto&... operands) { (io.prefetch(operands), ...); });
    if constexpr (IsAligned && kHasOneInput) {
      const int rows_ahead = ceil_div(kVectorsAhead, per_row);
      if (rows_ahead < extent.rows - io.at.row && io.is_inside(0))
        arch::prefetch_to_l2(params.acc.first.template row_start<Stored>(io.at.row + rows_ahead) + io.at.column);
    }
    epilogue::LoopedTile<Io, Epilogue::kAccumulators> tile(0, io);
    tile.fragments[0] = total(params.acc.first, extent, io);
    if constexpr (Epilogue::kAccumulators == 2) tile.fragments[1] = total(params.acc.second, extent, io);
    if ((threadIdx.x & (lanes(extent) - 1)) == 0) params.epilogue.apply(tile);
  }

  // A reduction's last run has all its lanes.
  static WARPGEMM_HOST_DEVICE int vectors_a_row(Extent extent) {
    constexpr bool kReduces = Epilogue::Operands::count(epilogue::OperandKind::RowReduction) > 0;
    return round_up(ceil_div(extent.columns, kVectorElements), kReduces ? Io::kRunLanes : 1);
  }
  static WARPGEMM_HOST_DEVICE std::int64_t vectors(Extent extent) {
    return std::int64_t{extent.rows} * vectors_a_row(extent);
  }

  // Only the passes that end a split-K are built with the loop, which would keep other passes' loads from overlapping.
  static constexpr bool kAddsParts =
      sizeof(Stored) > 2 && (std::is_same_v<Epilogue, epilogue::Store> || std::is_same_v<Epilogue, epilogue::Linear<>>);

  // A small output has too few vectors to hide the latency of a long sum, so adjacent lanes then share each.
  static constexpr int kSharingBits = 3, kSharingLanes = 1 << kSharingBits;
  static WARPGEMM_HOST_DEVICE int lanes(Extent extent) {
    return kAddsParts && extent.batch >= 2 * kSharingLanes ? kSharingLanes : 1;
  }

  static WARPGEMM_DEVICE typename Io::Fragment total(const Matrix& parts, Extent extent, const Io& io) {
    const int sharing = lanes(extent), first = arch::lane_id() & (sharing - 1);
    typename Io::Fragment total{};
#pragma unroll 4
    for (int part = first; part < (kAddsParts ? extent.batch : 1); part += sharing) {
      const auto vector = io.template load<Stored>(parts, part);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        total.values[i] = part == first ? widen(vector.elements[i]) : total.values[i] + widen(vector.elements[i]);
    }
    const unsigned sharers = ((1U << kSharingLanes) - 1) << (arch::lane_id() - first);
    for (int distance = 1; distance < sharing; distance *= 2) {
      for (auto& value : total.values) value += __shfl_xor_sync(sharers, value, distance);
    }
    return total;
  }
};

}  // namespace warpgemm::pass
