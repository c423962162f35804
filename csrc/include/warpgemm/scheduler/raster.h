// The order in which the tiles of the output are computed.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "warpgemm/core/macros.h"
#include "warpgemm/core/matrix.h"
#include "warpgemm/core/shape.h"

namespace warpgemm::scheduler {

// The rows of the output in a raster group: about the side of the square that a large GPU computes at once.
inline constexpr int kRasterGroupRows = 2048;

// Divides by a number that the host knows, in a few instructions instead of twenty: they stand between a block's start
// and its first load. Exact for dividends below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(unsigned value)
      : value_(std::max(value, 1U)),
        shift_(std::bit_width(value_ - 1)),
        factor_(static_cast<unsigned>(ceil_div<std::uint64_t>(std::uint64_t{1} << (31 + shift_), value_))) {}

  [[nodiscard]] WARPGEMM_HOST_DEVICE unsigned value() const { return value_; }

  // Returns the quotient, and leaves the remainder.
  WARPGEMM_HOST_DEVICE unsigned divide(unsigned& number) const {
    const unsigned doubled = 2 * number;
    const unsigned quotient = static_cast<unsigned>(std::uint64_t{doubled} * factor_ >> 32U) >> shift_;
    number -= quotient * value_;
    return quotient;
  }

 private:
  unsigned value_ = 1, shift_ = 0, factor_ = 1U << 31U;
};

// Numbers tiles so that those in flight together form a compact patch, and share their operands through L2. The output
// is cut into groups that are `group_tiles` tiles high. The order runs down each column of a group, across the group,
// and back across the next one, which then begins with the part of B that is still cached.
//
//    0  2  4  6
//    1  3  5  7       group_tiles = 2
//   14 12 10  8
//   15 13 11  9
template <class Tile>
class Raster {
 public:
  Raster() = default;
  Raster(Extent output, int group_tiles) : columns_(ceil_div(output.columns, Tile::kN)), count_(count_of(output)) {
    const unsigned rows = ceil_div(output.rows, Tile::kM);
    height_ = Divisor(std::min<unsigned>(group_tiles, rows));
    last_height_ = Divisor(rows % height_.value());
    whole_groups_ = rows / height_.value();
    per_group_ = Divisor(height_.value() * columns_);
    per_matrix_ = Divisor(rows * columns_);
  }

  // Whether tile numbers fit an int. They do for any output that fits in memory, except a vast batch of tiny ones.
  static bool can_number(Extent output) {
    return tiles_of_one_matrix(output) <= kMaxExtent && tiles_of_one_matrix(output) * output.batch <= kMaxExtent;
  }

  static int count_of(Extent output) { return static_cast<int>(tiles_of_one_matrix(output) * output.batch); }

  WARPGEMM_HOST_DEVICE int count() const { return static_cast<int>(count_); }
  WARPGEMM_HOST_DEVICE int group_tiles() const { return static_cast<int>(height_.value()); }
  WARPGEMM_HOST_DEVICE int columns() const { return static_cast<int>(columns_); }

  // The first element of a tile.
  WARPGEMM_HOST_DEVICE Position operator[](unsigned index) const {
    const unsigned batch = per_matrix_.divide(index), group = per_group_.divide(index);
    const unsigned along = Divisor(group < whole_groups_ ? height_ : last_height_).divide(index);
    const unsigned row = group * height_.value() + index;
    const unsigned column = group % 2 == 0 ? along : columns_ - 1 - along;
    return {static_cast<int>(batch), static_cast<int>(row * Tile::kM), static_cast<int>(column * Tile::kN)};
  }

 private:
  static std::int64_t tiles_of_one_matrix(Extent output) {
    return std::int64_t{ceil_div(output.rows, Tile::kM)} * ceil_div(output.columns, Tile::kN);
  }

  unsigned columns_ = 0, count_ = 0, whole_groups_ = 0;
  Divisor per_matrix_, per_group_, height_, last_height_;
};

}  // namespace warpgemm::scheduler
