// Groups of consecutive rows whose sizes only the device knows, such as the tokens of each expert.
//
// A tile must not reach into the next group, but TMA and the kernels' bounds checks stop only at the edge of a matrix.
// So a grouped kernel sees a matrix of `total` rows as a batch of overlapping *windows*, each of `total` rows. Window
// `e` ends just before row `e`:
//
//                     row 0     begin       end     total
//   the matrix          |---------|--group--|---------|
//   window `end`  |- - - - - - - -|--group--|
//                                 total - (end - begin)
//
// A group is then the last rows of the window that ends with it, and whatever lies past it is out of bounds: loaded as
// zeros, and never stored. The part of a window that lies before the matrix is never touched.
#pragma once

#include <cstdint>

#include "warpgemm/core/matrix.h"

namespace warpgemm {

// Which side of a product is divided.
enum class Grouping : std::uint8_t {
  None,
  Rows,  // each group of a's rows is multiplied by its own b, into those rows of the one output
  K,     // each group of K gives a product of its own, as in a weight's gradient
};

struct Groups {
  Grouping side = Grouping::None;
  int count = 0;
  // In device memory. An end that falls, or passes the last row, is read as the nearest one that does not.
  const int* ends = nullptr;
  // Whether the rows after the last group get zeros. Otherwise they are left alone.
  bool zeroes_rest = false;
  // Optional, in device memory: for each row of the product, the row of a that it reads.
  const int* gathered_rows = nullptr;

  bool operator==(const Groups&) const = default;
  explicit operator bool() const { return side != Grouping::None; }
};

inline Matrix windows_of(const Matrix& matrix, int total_rows) {
  Matrix windows = matrix.from(-total_rows, 0);
  windows.batch_stride = matrix.row_stride;
  return windows;
}

}  // namespace warpgemm
