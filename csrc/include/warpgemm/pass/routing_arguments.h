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

// Moves values between a row for each token and a row for each pair. Pairs without an expert are left out.
struct TokensAndPairs {
  int tokens, slots, columns;
  const int* rows;             // SortPairs's
  Matrix of_tokens, of_pairs;  // of one 16-bit type
};

// Copies each token's row to each of its pairs.
struct CopyToPairs : TokensAndPairs {};

// Gives each token the sum of its pairs' rows, in the order of its slots.
struct SumOverPairs : TokensAndPairs {
  Matrix factors;  // optional, tokens x slots: of the rows' type, or fp32
};

}  // namespace warpgemm::pass
