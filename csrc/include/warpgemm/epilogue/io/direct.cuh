// Moves an epilogue's operands straight between registers and global memory: any stride, any alignment, any type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/epilogue/io/stored_type.cuh"
#include "warpgemm/epilogue/io/warp_io.cuh"

namespace warpgemm::epilogue {

// A lane's pair of 16-bit columns is 4 bytes, so a plain store fills only half of each 32-byte sector that it touches.
// With `WidensStores`, the four lanes of a row first trade their pairs until each has eight adjacent columns.
template <class Element, Epilogue AnyEpilogue, class Iterator, bool IsTransposed, bool WidensStores = false>
class DirectIo : public WarpIo<Element, AnyEpilogue, Iterator, IsTransposed> {
  using Base = WarpIo<Element, AnyEpilogue, Iterator, IsTransposed>;
  using Base::origin_, Base::output_;

 public:
  using Base::Base;
  using Fragment = typename Base::Fragment;
  using Result = typename Base::Result;
  using Acc = typename Base::Acc;

  // Calls `use(index of a value in the fragment, the operand's element for it)`, at least for those inside the output.
  template <class Operand, class Use>
  WARPGEMM_DEVICE void read(const Operand& operand, int index, Use use) const {
    with_stored_type<Result>(operand, [&]<class Stored>(Stored*) {
      if constexpr (Operand::kIsVector) {
        read_vector<Stored, (Operand::kKind == OperandKind::PerRow) != IsTransposed>(operand, index, use);
      } else {
        visit<Stored>(
            operand, index,
            [&](int i, const auto& pair) {
              const auto values = ElementTraits<Stored>::unpack(pair);
              use(i, values.x);
              use(i + 1, values.y);
            },
            [&](int i, const Stored& element) { use(i, widen(element)); });
      }
    });
  }

  WARPGEMM_DEVICE void write(const auto& operand, int index, const Fragment& fragment) const {
    if constexpr (kWidensStores) {
      if (const Position at = Iterator::position(origin_, index); takes_vectors(operand, at))
        return store_vectors(fragment, operand, at);
    }
    const Acc* values = fragment.values;
    with_stored_type<Result>(operand, [&]<class Stored>(Stored*) {
      visit<Stored>(
          operand, index, [&](int i, auto& pair) { pair = ElementTraits<Stored>::pack(values[i], values[i + 1]); },
          [&](int i, Stored& element) { assign(element, values[i]); });
    });
  }

 private:
  static constexpr int kTradedColumns = 32, kTradedValues = 16;
  static constexpr bool kWidensStores = WidensStores && sizeof(Result) == 2 && Fragment::kRows == 16 &&
                                        Fragment::kBlockStride == 8 && Fragment::kColumns % kTradedColumns == 0;

  // Past the edge, it repeats the last element. The compiler merges the loads that several values share.
  template <class Stored, bool ByRow>
  WARPGEMM_DEVICE void read_vector(const Matrix& vector, int index, auto use) const {
    const int lane = arch::unhoisted_lane_id();
    const Position at = Iterator::position(origin_, index).moved(Fragment::row(lane, 0), Fragment::column(lane, 0));
#pragma unroll
    for (int i = 0; i < Fragment::kValues; ++i) {
      use(i, widen(*vector.at<Stored>(
                 ByRow ? Position{at.batch, min(at.row + Fragment::row(0, i), output_.rows - 1), 0}
                       : Position{at.batch, 0, min(at.column + Fragment::column(0, i), output_.columns - 1)})));
    }
  }

  // Visits the memory of each of this lane's values that lies inside the matrix: by pairs along a row that is whole,
  // contiguous and aligned, and otherwise one by one.
  template <class Stored>
  WARPGEMM_DEVICE void visit(const Matrix& matrix, int index, auto on_pair, auto on_element) const {
    using Pair = typename ElementTraits<Stored>::Pair;
    // Beside 192 accumulator registers there is no room to keep this function's addresses across the epilogue's loop.
    const int lane = arch::unhoisted_lane_id();
    const Position at = Iterator::position(origin_, index);
    const bool whole_rows = matrix.column_stride == 1 && at.column + Fragment::kSpan <= output_.columns;
#pragma unroll
    for (int first = 0; first < Fragment::kBlockValues; first += 2) {  // the first value of each of the lane's rows
      const Position start = at.moved(Fragment::row(lane, first), Fragment::column(lane, first));
      if (start.row >= output_.rows) continue;
      Stored* row = matrix.at<Stored>(start);
      if (whole_rows && reinterpret_cast<std::uintptr_t>(row) % sizeof(Pair) == 0) {
#pragma unroll
        for (int i = first; i < Fragment::kValues; i += Fragment::kBlockValues)
          on_pair(i, *reinterpret_cast<Pair*>(row + Fragment::column(0, i)));
      } else {
        const int columns_left = output_.columns - start.column;
        const std::int64_t stride = matrix.column_stride;
#pragma unroll
        for (int i = first; i < Fragment::kValues;
             i += Fragment::kBlockValues, row += Fragment::kBlockStride * stride) {
          if (Fragment::column(0, i) < columns_left) on_element(i, row[0]);
          if (Fragment::column(0, i + 1) < columns_left) on_element(i + 1, row[stride]);
        }
      }
    }
    __syncwarp();
  }

  // The answer is the same for every lane, as the shuffles need.
  WARPGEMM_DEVICE bool takes_vectors(const Matrix& to, Position at) const {
    const auto offsets = reinterpret_cast<std::uintptr_t>(to.data) | (to.row_stride | to.batch_stride) * sizeof(Result);
    return to.type == ElementTraits<Result>::kType && to.column_stride == 1 && offsets % kVectorBytes == 0 &&
           at.column + Fragment::kColumns <= output_.columns && at.row + Fragment::kRows <= output_.rows;
  }

  static WARPGEMM_DEVICE void store_vectors(const Fragment& fragment, const Matrix& to, Position at) {
    const int lane = arch::lane_id();
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      Result* row = to.at<Result>(at.moved(Fragment::row(lane, first), lane % 4 * 8));
#pragma unroll
      for (int group = 0; group < Fragment::kColumns / kTradedColumns; ++group) {
        const float* values = &fragment.values[group * kTradedValues + first];
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = ElementTraits<Result>::pack(values[i * 4], values[i * 4 + 1]);
        transpose_among_four(pairs, lane);
        *reinterpret_cast<uint4*>(row + group * kTradedColumns) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  // Word i of lane j becomes word j of lane i, by swapping one bit of the two indices at a time.
  static WARPGEMM_DEVICE void transpose_among_four(std::uint32_t (&words)[4], int lane) {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = (lane & bit) != 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((i & bit) != 0) continue;
        const std::uint32_t received = __shfl_xor_sync(~0U, is_upper ? words[i] : words[i | bit], bit);
        words[i] = is_upper ? received : words[i];
        words[i | bit] = is_upper ? words[i | bit] : received;
      }
    }
  }
};

}  // namespace warpgemm::epilogue
