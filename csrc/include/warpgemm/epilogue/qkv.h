// The epilogue of attention's input layers, whose weights are a WeightStack. A tile lies in one layer's output:
//
//   projected = acc + bias        output = rotate(projected / rms(its head) * (weight_offset + norm_weight))
//
// A thread holds columns 8 j + 2 t and the next of a row, for every j. So with whole heads in a tile, it has both
// members of each rotary pair, and a head's sum of squares takes two shuffles.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "warpgemm/core/problem.h"
#include "warpgemm/epilogue/operands.h"

#ifdef __CUDACC__
#include "warpgemm/arch/control.cuh"
#include "warpgemm/core/element.cuh"
#endif

namespace warpgemm::epilogue {

// Its vectors and tables have the results' type, and contiguous rows that start on vectors. Their indices do not follow
// the output's, so they are read straight from global memory.
struct Qkv : Defaults {
  static constexpr std::string_view kName = "qkv";
  static constexpr bool kRequiresTma = true;
  static constexpr int kTileColumns = WeightStack::kRowStep;

  ColumnRangeOutput<"q"> q;
  ColumnRangeOutput<"k"> k;
  ColumnRangeOutput<"v"> v;
  ColumnRangeOutput<"projected_q"> projected_q;  // for the norms' backward pass: both of these, or neither
  ColumnRangeOutput<"projected_k"> projected_k;

  std::array<Matrix, 3> biases;        // each optional
  std::array<Matrix, 2> norm_weights;  // of the queries and the keys: both, or neither
  float eps = 0, weight_offset = 0;
  Matrix cos, sin;  // optional, and of equal strides: sequences x tokens x head_dim. They pair a head's two halves
  int sequences = 1, tokens = 1;  // whose product is the output's rows
  int head_dim = kTileColumns;

  using Operands = OperandList<&Qkv::projected_q, &Qkv::projected_k, &Qkv::q, &Qkv::k, &Qkv::v>;

  // For the planner: the matrices of the output's shape that a tile of the queries moves.
  [[nodiscard]] int whole_tiles() const { return 1 + (projected_q ? 1 : 0); }

  static constexpr bool takes_heads_of(std::int64_t columns) {
    return columns == kTileColumns || columns == kTileColumns / 2;
  }

#ifdef __CUDACC__
  template <class Tile>
  WARPGEMM_DEVICE void apply(Tile& tile) const {
    using Result = typename Tile::Result;
    const int column = tile.origin().column;
    const bool is_v = column >= v.first_column, is_q = column < k.first_column;
    if (const Matrix& bias = biases[is_v ? 2 : is_q ? 0 : 1]) {
      const int first = column - (is_v ? v.first_column : is_q ? 0 : k.first_column);
      const int last_pair = (is_v ? v.columns : is_q ? q.columns : k.columns) - 2;
      tile.for_each_fragment([&](auto& fragment, Position) { add_bias<Result>(fragment, bias, first, last_pair); });
    }
    if (is_v) return tile.store(v);

    if (projected_q) is_q ? tile.store(projected_q) : tile.store(projected_k);
    if (const Matrix& weight = norm_weights[is_q ? 0 : 1])
      tile.for_each_fragment([&](auto& fragment, Position) { normalize<Result>(fragment, weight); });
    if (cos && head_dim == kTileColumns) {
      tile.for_each_fragment([&](auto& fragment, Position at) { rotate<Result, kTileColumns>(fragment, at.row); });
    } else if (cos) {
      tile.for_each_fragment([&](auto& fragment, Position at) { rotate<Result, kTileColumns / 2>(fragment, at.row); });
    }
    is_q ? tile.store(q) : tile.store(k);
  }

 private:
  // Two adjacent elements.
  template <class Result>
  static WARPGEMM_DEVICE float2 load_pair(const Matrix& matrix, std::int64_t offset) {
    const Result* first = static_cast<const Result*>(matrix.data) + offset;
    return ElementTraits<Result>::unpack(*reinterpret_cast<const std::uint32_t*>(first));
  }

  // A thread's pair from each of four blocks of a table's row. Loads of a pair would take the L1 cache eight cycles
  // each, one for each of the warp's rows, and wgmma leaves it few to spare. So each of a row's four lanes loads a
  // whole block, and they transpose those.
  static constexpr int kQuadColumns = 32;

  template <class Result>
  struct Pairs {
    std::uint32_t words[4];

    WARPGEMM_DEVICE Pairs(const Matrix& table, std::int64_t offset, int lane) {
      const uint4 block =
          *reinterpret_cast<const uint4*>(static_cast<const Result*>(table.data) + offset + lane % 4 * 8);
      words[0] = block.x, words[1] = block.y, words[2] = block.z, words[3] = block.w;
#pragma unroll
      for (int bit = 1; bit <= 2; ++bit) {
#pragma unroll
        for (const int low : {0, 3 - bit}) {
          const bool is_high = (lane & bit) != 0;
          const std::uint32_t taken = __shfl_xor_sync(~0U, is_high ? words[low] : words[low + bit], bit);
          words[low] = is_high ? taken : words[low];
          words[low + bit] = is_high ? words[low + bit] : taken;
        }
      }
    }

    WARPGEMM_DEVICE float2 operator[](int block) const { return ElementTraits<Result>::unpack(words[block]); }
  };

  // In a block of eight columns, a thread's values 0 and 1 are in one row, and 2 and 3 in another.
  template <class Result, class Fragment>
  static WARPGEMM_DEVICE void add_bias(Fragment& fragment, const Matrix& bias, int first_column, int last_pair) {
    static_assert(Fragment::kColumns == kTileColumns);
    const int own = first_column + Fragment::column(arch::unhoisted_lane_id(), 0);
#pragma unroll
    for (int block = 0; block < kTileColumns / 8; ++block) {
      const float2 pair = load_pair<Result>(bias, min(own + 8 * block, last_pair));
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment.values[4 * block + i] += i % 2 == 0 ? pair.x : pair.y;
    }
  }

  // Each half of the tile is a head, or else they are one head together.
  template <class Result, class Fragment>
  WARPGEMM_DEVICE void normalize(Fragment& fragment, const Matrix& weight) const {
    constexpr int kHalfValues = Fragment::kValues / 2;
    float factors[2][2] = {};  // by row and half
#pragma unroll
    for (int i = 0; i < Fragment::kValues; ++i)
      factors[i / 2 % 2][i / kHalfValues] += fragment.values[i] * fragment.values[i];
#pragma unroll
    for (float (&halves)[2] : factors) {
      if (head_dim == kTileColumns) halves[0] = halves[1] = halves[0] + halves[1];
#pragma unroll
      for (float& sum : halves) {
        sum += __shfl_xor_sync(~0U, sum, 1);
        sum += __shfl_xor_sync(~0U, sum, 2);
        sum = rsqrtf(sum * (head_dim == kTileColumns ? 1.0F / kTileColumns : 2.0F / kTileColumns) + eps);
      }
    }
    const int own = Fragment::column(arch::unhoisted_lane_id(), 0);
#pragma unroll
    for (int block = 0; block < kTileColumns / 8; ++block) {
      const float2 pair = load_pair<Result>(weight, (own + 8 * block) & (head_dim - 1));
#pragma unroll
      for (int i = 4 * block; i < 4 * block + 4; ++i)
        fragment.values[i] *= factors[i / 2 % 2][i / kHalfValues] * (weight_offset + (i % 2 == 0 ? pair.x : pair.y));
    }
  }

  template <class Result, int HeadDim, class Fragment>
  WARPGEMM_DEVICE void rotate(Fragment& fragment, int first_row) const {
    constexpr int kHalf = HeadDim / 2;
    const auto turn = [](float& first, float& second, float cos_first, float sin_first, float cos_second,
                         float sin_second) {
      const float turned = first * cos_first - second * sin_first;
      second = second * cos_second + first * sin_second;
      first = turned;
    };
    const int lane = arch::unhoisted_lane_id();
#pragma unroll
    for (int value = 0; value < 4; value += 2) {
      // This branch also keeps ptxas from loading several rows' angles at once, for which there are no registers.
      if (first_row + Fragment::row(0, value) >= sequences * tokens) break;
      // Rows past the edge repeat the last one; their results are never stored.
      const unsigned row = min(first_row + Fragment::row(lane, value), sequences * tokens - 1);
      const unsigned sequence = row / tokens, token = row - sequence * tokens;
      const std::int64_t start = sequence * cos.batch_stride + token * cos.row_stride;
#pragma unroll
      for (int column = 0; column < kHalf; column += kQuadColumns) {
        const Pairs<Result> cos_first(cos, start + column, lane), cos_second(cos, start + column + kHalf, lane);
        const Pairs<Result> sin_first(sin, start + column, lane), sin_second(sin, start + column + kHalf, lane);
#pragma unroll
        for (int block = 0; block < kQuadColumns / 8; ++block) {
#pragma unroll
          for (int head = 0; head < kTileColumns; head += HeadDim) {
            float* first = fragment.values + (head + column) / 2 + 4 * block + value;
            float* second = first + kHalf / 2;
            turn(first[0], second[0], cos_first[block].x, sin_first[block].x, cos_second[block].x, sin_second[block].x);
            turn(first[1], second[1], cos_first[block].y, sin_first[block].y, cos_second[block].y, sin_second[block].y);
          }
        }
      }
    }
  }
#endif
};

}  // namespace warpgemm::epilogue
