// The arguments of the passes that normalise rows, forward and backward.
#pragma once

#include "warpgemm/pass/arguments.h"

namespace warpgemm::pass {

// With n = (x - mean) / sqrt(variance + eps), where the mean is zero unless `is_centered`:
//
//   y = n * (weight_offset + weight) + bias
//
// Every matrix has vector rows, of a multiple of 8 columns. Those of x's shape are 16-bit or fp32.
struct NormFormula {
  static constexpr int kMostColumns = 8192;

  int rows = 0, columns = 0;
  Matrix weight;  // optional, of x's type or fp32. Without one, the factor is 1
  float eps = 0, weight_offset = 0;
  bool is_centered = false;
};

struct Norm {
  NormFormula formula;
  Matrix x;
  Matrix residual, sum;  // optional, of x's type: x + residual is rounded, stored, and takes x's place
  Matrix bias;           // optional, of the weight's type
  Matrix y;

  // Optional, if x and y have one 16-bit type: y once more, for a quantized layer. In blocks it needs wide rows.
  EightBits quantized;
  static constexpr int kFewestColumnsInBlocks = 512;
};

struct NormBackward {
  NormFormula formula;
  Matrix x, grad_y;
  Matrix grad_sum;  // optional, of x's type: what reaches x by other ways, which is added
  Matrix grad_x;
  // Optional, fp32, `blocks` x columns, or twice as wide if `sums_bias`. Each block leaves its share of the weight's
  // gradient, and then of the bias's.
  Matrix partial_gradients;
  bool sums_bias = false;
  int blocks = 0;
};

}  // namespace warpgemm::pass
