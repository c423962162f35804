// The arguments of the passes over attention's heads.
#pragma once

#include <array>
#include <cstdint>

#include "warpgemm/core/matrix.h"

namespace warpgemm::pass {

// sequences x tokens x heads x head_dim, of a 16-bit type. `first` is each token's first head. Heads start on vectors.
struct Heads {
  Matrix first;
  std::int64_t head_stride = 0;
};

// output = rotate(input / rms(its head) * (weight_offset + norm_weight)), for the queries and the keys. Backward,
// `output` is the input's gradient.
struct RotateHeads {
  static constexpr int kLargestHead = 256;

  struct Part {
    int heads = 0;
    Heads input;  // backward needs it only for a norm
    Heads grad_output;
    Heads output;
    Matrix norm_weight;  // optional; of the heads' type or fp32
    int blocks = 0;      // that work on this part, at least 1
  };

  int sequences = 0, tokens = 0, head_dim = 0;  // head_dim is a multiple of 8
  std::array<Part, 2> parts;
  float eps = 0, weight_offset = 0;

  // Optional, of the heads' type or fp32: sequences x tokens x rotated_columns, with vector rows. They turn a head's
  // first columns, a multiple of 16, in pairs that are adjacent or else half of those columns apart.
  Matrix cos, sin;
  int rotated_columns = 0;
  bool is_interleaved = false;

  bool is_backward = false;
  Matrix partial_gradients;  // optional, fp32: each block's share of the norm weights' gradients, 2 x head_dim
};

// Writes new keys and values, 16-bit, to two caches from the token at `*length` on, and advances that.
struct AppendToCache {
  int sequences = 0, tokens = 0, heads = 0, head_dim = 0, capacity = 0;
  std::array<Heads, 2> entries, caches;
  std::int64_t* length = nullptr;
};

}  // namespace warpgemm::pass
