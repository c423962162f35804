// Epilogue accesses straight between registers and global memory: any stride, any alignment, any type.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/problem.h"

namespace warpgemm::epilogue {

template <class Element, class Walk>
class DirectIo {
  using Piece = typename Walk::Piece;
  using Sum = SumOf<Element>;

 public:
  using Result = typename ElementTraits<Element>::Result;
  static constexpr bool kScales = kScalesRows<Element>;

  WARPGEMM_DEVICE DirectIo(const Gemm& gemm, Position warp_origin) : gemm_(gemm), origin_(warp_origin) {}

  WARPGEMM_DEVICE void scale(Piece& piece, int index) const {
    const auto times = [&](int i, float scale) { piece.values[i] = __fmul_rn(piece.values[i], scale); };
    read<float>(gemm_.a_scale, index, times);
    if (kIsScaled<Element>) read<float>(gemm_.b_scale, index, times);
  }

  WARPGEMM_DEVICE void scale_and_add_bias(Piece& piece, int index) const {
    const Sum alpha = gemm_.alpha.as<Sum>();
    const auto add_one = [&](int i, Sum bias) { piece.values[i] = multiply_add(alpha, piece.values[i], bias); };
    widens(gemm_.bias) ? read<Sum>(gemm_.bias, index, add_one) : read<Result>(gemm_.bias, index, add_one);
  }

  WARPGEMM_DEVICE void add_up_bias(Piece& piece, int index) const {
    read<Result>(gemm_.up_bias, index, [&](int i, Sum bias) { piece.values[i] += bias; });
  }

  WARPGEMM_DEVICE void add_c(Piece& piece, int index) const { add(piece, index, gemm_.c, gemm_.beta.as<Sum>()); }
  WARPGEMM_DEVICE void add_residual(Piece& piece, int index) const { add(piece, index, gemm_.residual, 1); }

  // Input 0 is the pre-activation, and 1 the up projection's. Values outside the matrix are zero.
  WARPGEMM_DEVICE void load_saved(Piece& piece, int index, int input) const {
    piece = {};
    read<Result>(input == 0 ? gemm_.preactivation : gemm_.up_preactivation, index,
                 [&](int i, Sum value) { piece.values[i] = value; });
  }

  // `to` is a member of matrices().
  WARPGEMM_DEVICE const Gemm& matrices() const { return gemm_; }
  WARPGEMM_DEVICE void store(const Piece& piece, int index, const Matrix& to) const {
    widens(to) ? write<Sum>(to, index, piece) : write<Result>(to, index, piece);
  }

  WARPGEMM_DEVICE void store_output(const Piece& piece, int index) const {
    const Matrix& output = gemm_.output;
    holds_sums(output) ? write<Sum>(output, index, piece) : write<Result>(output, index, piece);
  }

 private:
  static WARPGEMM_DEVICE bool holds_sums(const Matrix& matrix) {
    return std::is_same_v<Result, Sum> || matrix.type == ElementTraits<Sum>::kType;
  }

  // Only beside 8-bit operands can a bias or a pre-activation be wider than the kernel's results.
  static WARPGEMM_DEVICE bool widens(const Matrix& matrix) { return kIsScaled<Element> && holds_sums(matrix); }

  WARPGEMM_DEVICE void add(Piece& piece, int index, const Matrix& source, Sum scale) const {
    const auto add_one = [&](int i, Sum value) { piece.values[i] = multiply_add(scale, value, piece.values[i]); };
    holds_sums(source) ? read<Sum>(source, index, add_one) : read<Result>(source, index, add_one);
  }

  template <class Stored, class Use>
  WARPGEMM_DEVICE void read(const Matrix& source, int index, Use use) const {
    visit<Stored>(
        source, index,
        [&](int i, const auto& pair) {
          const auto values = ElementTraits<Stored>::unpack(pair);
          use(i, values.x);
          use(i + 1, values.y);
        },
        [&](int i, const Stored& element) { use(i, widen(element)); });
  }

  template <class Stored>
  WARPGEMM_DEVICE void write(const Matrix& to, int index, const Piece& piece) const {
    visit<Stored>(
        to, index, [&](int i, auto& pair) { pair = ElementTraits<Stored>::pack(piece.values[i], piece.values[i + 1]); },
        [&](int i, Stored& element) { assign(element, piece.values[i]); });
  }

  // Hands each of this lane's values that lies inside the matrix its place in memory: by pairs along a row that is
  // whole, contiguous and aligned, else one by one.
  template <class Stored, class OnPair, class OnElement>
  WARPGEMM_DEVICE void visit(const Matrix& matrix, int index, OnPair on_pair, OnElement on_element) const {
    using Pair = typename ElementTraits<Stored>::Pair;
    // Beside 192 sums there is no room to keep this function's addresses across the epilogue's loop.
    const int lane = arch::unhoisted_lane_id();
    const Position at = Walk::position(origin_, index);
    const bool whole_rows = matrix.column_stride == 1 && at.column + Piece::kSpan <= gemm_.n;
#pragma unroll
    for (int first = 0; first < Piece::kBlockValues; first += Walk::kElementsPerAccess) {  // of each of the lane's rows
      const Position start = at.moved(Piece::row(lane, first), Piece::column(lane, first));
      if (start.row >= gemm_.m) continue;
      Stored* row = matrix.at<Stored>(start);
      if (whole_rows && reinterpret_cast<std::uintptr_t>(row) % sizeof(Pair) == 0) {
#pragma unroll
        for (int i = first; i < Piece::kValues; i += Piece::kBlockValues)
          on_pair(i, *reinterpret_cast<Pair*>(row + Piece::column(0, i)));
      } else {
        const int columns_left = gemm_.n - start.column;
        const std::int64_t stride = matrix.column_stride;
#pragma unroll
        for (int i = first; i < Piece::kValues; i += Piece::kBlockValues, row += Piece::kBlockStride * stride) {
          if (Piece::column(0, i) < columns_left) on_element(i, row[0]);
          if (Piece::column(0, i + 1) < columns_left) on_element(i + 1, row[stride]);
        }
      }
    }
    __syncwarp();
  }

 protected:
  const Gemm& gemm_;
  Position origin_;
};

}  // namespace warpgemm::epilogue
