// Moves an epilogue's operands on Hopper: subtiles pass through shared memory, and TMA moves them asynchronously.
#pragma once

#include <algorithm>

#include "warpgemm/arch/tensor_map.h"
#include "warpgemm/core/groups.h"
#include "warpgemm/epilogue/io/shared_vector.cuh"
#include "warpgemm/epilogue/io/staging_buffers.cuh"
#include "warpgemm/epilogue/io/warp_io.cuh"

namespace warpgemm::epilogue {

// For an epilogue that satisfies can_use_tma. Each warp has `Buffers` subtiles of shared memory. With `Prefetches`, the
// inputs that do not fit them are brought into L2: that pays only where the tensor cores wait for the epilogue.
// With `InWindows`, the operands are those of core/groups.h, and the inputs are loaded from the plain matrices.
template <class Element, Epilogue AnyEpilogue, class Iterator, class Team, int Buffers, bool Prefetches, class Delays,
          bool InWindows = false>
class StagedIo : public WarpIo<Element, AnyEpilogue, Iterator, Team::kTransposes> {
  using Base = WarpIo<Element, AnyEpilogue, Iterator, Team::kTransposes>;
  using Base::origin_, Base::output_;
  using Operands = typename AnyEpilogue::Operands;

  static constexpr int kInputs = Operands::count(OperandKind::TileInput),
                       kOutputs = Operands::count(OperandKind::TileOutput);
  static constexpr bool kByOperand = AnyEpilogue::kInputOrder == InputOrder::ByOperand;
  static constexpr int kInterleaved = kByOperand || kInputs == 0 ? 1 : kInputs;  // inputs that are read in alternation
  static constexpr int kLoadBuffers = kByOperand ? Buffers : Buffers / 2;
  static constexpr int kFirstStoreBuffer = kByOperand || kInputs == 0 ? 0 : kLoadBuffers;
  using Loads = LoadBuffers<ResultOf<Element>, Team, kLoadBuffers, Delays>;
  using Stores = StoreBuffers<ResultOf<Element>, Team, Buffers - kFirstStoreBuffer, Delays>;

  // The floats of shared memory that the vector operands take; with `Until`, only those before that operand.
  template <class Until = void>
  static constexpr int kVectorFloats =
      Operands::template count<Until>(OperandKind::PerRow) * kVectorLength<Iterator, !Team::kTransposes> +
      Operands::template count<Until>(OperandKind::PerColumn) * kVectorLength<Iterator, Team::kTransposes>;

  // The index of a tile operand's tensor map. The inputs come first.
  template <class Operand>
  static constexpr int kMap =
      (Operand::kKind == OperandKind::TileOutput ? kInputs : 0) + Operands::template count<Operand>(Operand::kKind);

 public:
  using Fragment = typename Base::Fragment;
  using Result = typename Base::Result;
  static constexpr int kWarpBytes = Buffers * StagingBuffer<Team>::kBytes / Team::kWarps;
  static constexpr int kWarpBarriers = kInputs > 0 ? kLoadBuffers : 0;
  static constexpr int kVectorsBytes = kVectorFloats<> * sizeof(float);

  struct Params {
    // The maps of the first tiles that `apply` reads and writes, or -1. An input that it reads only after a store does
    // not count: that one cannot be loaded ahead, since the store needs the buffers.
    int first_input = -1, first_output = -1;
    int subtiles, whole_subtiles;
    // If the tile's width is chosen at run time, its last subtiles may be narrower, and each output has a second map.
    CUtensorMap maps[std::max(kInputs + (Iterator::kHasRuntimeColumns ? 2 : 1) * kOutputs, 1)];

    // `columns` is the accumulator's width.
    cudaError_t encode(const AnyEpilogue& epilogue, Extent output, int columns) {
      constexpr int kSubtilesInColumn = Iterator::kIterations * Fragment::kColumns / Iterator::kColumns;
      subtiles = ceil_div(columns, Fragment::kColumns) * kSubtilesInColumn;
      whole_subtiles = columns / Fragment::kColumns * kSubtilesInColumn;
      const int all_columns = output.columns;
      cudaError_t error = cudaSuccess;
      const auto encode_map = [&](int index, const Matrix& matrix, int rows) {
        if (error == cudaSuccess)
          error = arch::encode_tensor_map(maps[index], matrix, output, {rows, Team::kBoxColumns});
      };
      Operands::for_each(epilogue, [&]<class Operand>(const Operand& operand) {
        if constexpr (Operand::kIsTile) {
          if (!operand) return;
          int& first = Operand::kKind == OperandKind::TileInput ? first_input : first_output;
          if (first < 0 && first_output < 0) first = kMap<Operand>;
          output.columns = all_columns;
          if constexpr (requires { operand.columns; }) output.columns = operand.columns;
          const bool is_shifted = InWindows && Operand::kKind == OperandKind::TileInput;
          encode_map(kMap<Operand>, operand.from(is_shifted ? output.rows : 0, 0), Team::kBoxRows);
          if (Iterator::kHasRuntimeColumns && Operand::kKind == OperandKind::TileOutput && whole_subtiles < subtiles)
            encode_map(kMap<Operand> + kOutputs, operand, columns % Fragment::kColumns);
        }
      });
      return error;
    }

    WARPGEMM_DEVICE void prefetch_map() const {
      if (first_output >= 0) arch::prefetch_tensor_map(maps[first_output]);
    }
  };

  // This team's part of shared memory.
  struct Storage {
    arch::SharedAddress buffers;  // kWarpBytes for each warp, aligned to the swizzle's period
    arch::Mbarrier loaded;        // kWarpBarriers, each for one arrival
    float* vectors;               // kVectorsBytes, shared by the warpgroup
    int group_barrier;            // a named barrier of the warpgroup's own
  };

  WARPGEMM_DEVICE StagedIo(const Params& params, const Extent& output, Storage storage)
      : Base(output, {}),
        params_(params),
        loads_(Team(storage.group_barrier), storage.buffers, storage.loaded),
        stores_(Team(storage.group_barrier), storage.buffers + kFirstStoreBuffer * StagingBuffer<Team>::kBytes),
        vectors_(storage.vectors),
        group_barrier_(storage.group_barrier) {}

  WARPGEMM_DEVICE int subtiles() const {
    return Iterator::kHasRuntimeColumns ? params_.subtiles : Iterator::kIterations;
  }

  // The whole warpgroup fetches the tile's vectors. A warp that will run the epilogue also starts to load its inputs,
  // so that they arrive during the main loop.
  WARPGEMM_DEVICE void begin_tile(const AnyEpilogue& epilogue, Position warp_origin, bool runs_epilogue) {
    origin_ = warp_origin;
    Operands::unpack(epilogue, [&](const auto&... operands) {
      if (((operands.kIsVector && operands) || ...)) {
        arch::sync_threads<arch::kWarpgroupSize>(group_barrier_);  // the other warps have finished with the last tile's
        fetch_vectors(operands...);
        arch::sync_threads<arch::kWarpgroupSize>(group_barrier_);
      }
    });
    if constexpr (kInputs > 0) {
      if (runs_epilogue && (!kByOperand || params_.first_input >= 0)) start_loads(kByOperand ? params_.first_input : 0);
    }
  }

  // Calls `use(index of a value in the fragment, the operand's element for it)`.
  template <class Operand>
  WARPGEMM_DEVICE void read(const Operand& /*operand*/, int index, auto use) {
    if constexpr (Operand::kIsVector) {
      vector_of<Operand>().read(index, use);
    } else if constexpr (kByOperand) {
      constexpr bool kIsListedFirst =
          kMap<Operand> == 0 && Operands::template count<Operand>(OperandKind::TileOutput) == 0;
      if (!kIsListedFirst && index == 0 && params_.first_input != kMap<Operand>) start_loads(kMap<Operand>);
      // The branch around a subtile past the edge also keeps ptxas from running several subtiles' loads ahead of their
      // arithmetic, for which a large accumulator leaves no registers.
      loads_.read(index, boxes(kMap<Operand>), subtiles(), use,
                  Iterator::position(origin_, index).column < output_.columns);
    } else {
      loads_.read(index * kInterleaved + kMap<Operand>, boxes(0), kInterleaved * subtiles(), use);
    }
  }

  template <class Operand>
  WARPGEMM_DEVICE void write(const Operand& operand, int index, const Fragment& fragment) {
    int first_column = 0;
    if constexpr (requires { operand.first_column; }) first_column = operand.first_column;
    const bool is_narrow = Iterator::kHasRuntimeColumns && index >= params_.whole_subtiles;
    stores_.store(fragment, params_.maps[kMap<Operand> + (is_narrow ? kOutputs : 0)],
                  Iterator::position(origin_, index).moved(0, -first_column));
  }

  // Must be called before the block exits.
  static WARPGEMM_DEVICE void drain() { Stores::drain(); }

 private:
  // The boxes that are read in sequence, from the inputs that begin with `first_map`.
  WARPGEMM_DEVICE auto boxes(int first_map) const {
    return [this, first_map](unsigned i) {
      const Position box = Team::box(Iterator::position(origin_, i / kInterleaved));
      const int rows = Team::kTransposes ? output_.columns : output_.rows;
      return Box{params_.maps[first_map + i % kInterleaved], InWindows ? outside_windows(box, rows) : box};
    };
  }

  WARPGEMM_DEVICE void start_loads(int first_map) const {
    if (kByOperand) drain();  // the stores have had the same buffers
    loads_.start(boxes(first_map), kInterleaved * subtiles(), Prefetches);
  }

  template <class Operand>
  WARPGEMM_DEVICE auto vector_of() const {
    using Stored = std::conditional_t<Operand::kPrecision == Precision::Accumulator, float, Result>;
    return SharedVector<Stored, Iterator, (Operand::kKind == OperandKind::PerRow) != Team::kTransposes>(
        vectors_ + kVectorFloats<Operand>);
  }

  // The recursion issues every vector's loads before it waits for the first.
  WARPGEMM_DEVICE void fetch_vectors() const {}

  template <class Operand>
  WARPGEMM_DEVICE void fetch_vectors(const Operand& operand, const auto&... others) const {
    if constexpr (Operand::kIsVector) {
      auto vector = vector_of<Operand>();
      if (operand) vector.fetch(operand, output_, origin_);
      fetch_vectors(others...);
      if (operand) vector.publish();
    } else {
      fetch_vectors(others...);
    }
  }

  const Params& params_;
  Loads loads_;
  Stores stores_;
  float* vectors_;
  int group_barrier_;
};

}  // namespace warpgemm::epilogue
