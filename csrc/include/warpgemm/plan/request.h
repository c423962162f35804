// What a caller may ask of the planner.
#pragma once

#include <optional>

#include "warpgemm/core/enums.h"

namespace warpgemm::plan {

// How each tile's K is divided. The blocks of a cluster `split` it, and add their sums up through shared memory. Beyond
// that, `slices` leave their sums in global memory, for a second kernel to add up.
struct Division {
  int split = 1, slices = 1;
};

// The largest cluster that every Hopper GPU has.
inline constexpr int kLargestSplit = 8;

// Where a field is empty, the planner chooses.
struct Request {
  std::optional<OpClass> op_class;
  std::optional<Arch> arch;  // use only what this architecture has
  bool allows_tf32 = false;  // asking for tensor cores by op_class allows it too
  bool allows_split_k = true;
  bool batch_invariant = false;  // choose only among kernels that give a row the same bits
  std::optional<Division> division;
};

}  // namespace warpgemm::plan
