// The arguments of the passes around the experts' products.
#pragma once

#include <cstdint>

#include "warpgemm/core/matrix.h"

namespace warpgemm::pass {

// Sorts the pairs of a token and one of its slots by their expert, keeping their order. Each pair becomes a row of the
// grouped products. Those whose index is no expert's come last, in no group.
struct SortPairs {
  static constexpr int kNone = -1;

  int pairs, slots, experts;
  const std::int64_t* index;  // for each pair
  int* ends;                  // for each expert
  int* rows;                  // for each pair; kNone if it has no expert
  int* tokens;                // for each row; likewise
};

// output[r] = the sum over s of factors[r, s] * input[sources[r, s]], in the order of s. A negative source is left out.
struct SumRows {
  int rows, columns, terms;
  const int* sources;
  Matrix input, output;  // of one 16-bit type
  Matrix factors;        // optional: of that type, or fp32
};

}  // namespace warpgemm::pass
