// Groups of consecutive rows whose sizes only the device knows, such as the tokens of each expert.
//
// A tile must not store into the next group, nor sum over it. But TMA and the kernels' bounds checks stop only at the
// edge of a matrix. So a grouped kernel sees a matrix as a batch of overlapping *windows*, one for each row, and picks
// the window that has an edge where the group does:
//
//                                      row 0     begin       end     total
//   the matrix                           |---------|--group--|---------|
//   an output: window `end`     |- - - - - - - - - |--group--|            what lies past it is not stored
//   a side of K: window `begin`                    |--group--|- - - - - - - - -|   what lies before it reads as zeros
//
// The part of a window that lies outside the matrix is never touched. Only stores may use the first kind: a TMA load
// fails if its tensor map's address is unmapped. Rows are loaded from the plain matrix, since those of the next group
// only give results that are not stored.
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
  // Optional, in device memory: for each row of the product, the row of a that it reads, or a negative number.
  const int* gathered_rows = nullptr;

  bool operator==(const Groups&) const = default;
  explicit operator bool() const { return side != Grouping::None; }
};

// Window `e` has `total_rows` rows, and ends just before row `e`.
inline Matrix windows_ending_at_each_row(const Matrix& matrix, int total_rows) {
  Matrix windows = matrix.from(-total_rows, 0);
  windows.batch_stride = matrix.row_stride;
  return windows;
}

// Where a position in such a window lies in the matrix.
WARPGEMM_HOST_DEVICE Position outside_windows(Position in_window, int total_rows) {
  return {0, in_window.batch - (total_rows - in_window.row), in_window.column};
}

}  // namespace warpgemm
