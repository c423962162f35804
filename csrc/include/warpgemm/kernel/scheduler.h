// The order in which the tiles of the output are computed.
#pragma once

#include <cstdint>

#include "warpgemm/core/macros.h"
#include "warpgemm/core/problem.h"
#include "warpgemm/core/shape.h"

namespace warpgemm::kernel {

// The rows of the output in a band: about the side of the square that a large GPU computes at once.
inline constexpr int kBandRows = 2048;

// A run of steps of K.
struct Steps {
  int first, count;

  // One of `parts` nearly equal shares of them; the first ones are the longer.
  WARPGEMM_HOST_DEVICE Steps share(int part, int parts) const {
    const int each = count / parts, longer = count - each * parts;
    return {first + part * each + (part < longer ? part : longer), each + (part < longer ? 1 : 0)};
  }
};

// Numbers tiles so that those in flight together form a compact patch, and share their operands through L2. The output
// is cut into bands of `band_tiles` tiles; the order runs down each column of a band, across the band, and back across
// the next, which so begins with the part of B that is still cached.
//
//    0  2  4  6
//    1  3  5  7       band_tiles = 2
//   14 12 10  8
//   15 13 11  9
template <class Tile>
class TileOrder {
 public:
  TileOrder() = default;
  TileOrder(Extent output, int band_tiles)
      : rows_(ceil_div(output.rows, Tile::kM)),
        columns_(ceil_div(output.columns, Tile::kN)),
        band_tiles_(band_tiles > 1 ? band_tiles : 1),
        count_(output.batch * rows_ * columns_) {}

  // Whether tile numbers fit an int. They do for any output that fits in memory, unless it is a vast batch of tiny
  // ones.
  static bool can_number(Extent output) {
    const std::int64_t tiles = std::int64_t{ceil_div(output.rows, Tile::kM)} * ceil_div(output.columns, Tile::kN);
    return tiles <= kMaxExtent && tiles * output.batch <= kMaxExtent;
  }

  WARPGEMM_HOST_DEVICE int count() const { return static_cast<int>(count_); }
  WARPGEMM_HOST_DEVICE int band_tiles() const { return static_cast<int>(band_tiles_ < rows_ ? band_tiles_ : rows_); }
  WARPGEMM_HOST_DEVICE int columns() const { return static_cast<int>(columns_); }

  // The first element of a tile.
  WARPGEMM_HOST_DEVICE Position operator[](unsigned index) const {
    unsigned batch = 0;
    if (const unsigned per_matrix = rows_ * columns_; index >= per_matrix) {
      batch = index / per_matrix;
      index -= batch * per_matrix;
    }
    const unsigned band = index / (band_tiles_ * columns_), first_row = band * band_tiles_;
    const unsigned height = rows_ - first_row < band_tiles_ ? rows_ - first_row : band_tiles_;
    index -= first_row * columns_;
    const unsigned along = index / height, row = first_row + index - along * height;
    const unsigned column = band % 2 == 0 ? along : columns_ - 1 - along;
    return {static_cast<int>(batch), static_cast<int>(row * Tile::kM), static_cast<int>(column * Tile::kN)};
  }

 private:
  unsigned rows_ = 0, columns_ = 0, band_tiles_ = 1, count_ = 0;  // unsigned division is the cheaper on a GPU
};

}  // namespace warpgemm::kernel
