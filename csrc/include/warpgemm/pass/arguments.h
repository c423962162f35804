// The arguments of the passes: the kernels that move and transform data without multiplying matrices.
#pragma once

#include "warpgemm/core/problem.h"

namespace warpgemm::pass {

// An accumulator that is already in memory, for an epilogue to be applied to.
struct StoredAccumulator {
  Extent extent;         // the batch counts the parts of a split-K workspace, and is otherwise 1
  Matrix first, second;  // the second is for an epilogue that takes two
};

// A packed or scaled weight, and its dense form of n x k.
struct Unpacking {
  Problem weight;  // of which n, k, b, packing, metadata and group are used
  Matrix scales;   // fp32, 1 x n; for a weight that has no metadata
  Matrix dense;
  bool compresses = false;  // for a sparse weight: writes its values instead, from the positions that it keeps
};

// The largest magnitude that quantization gives a value of an 8-bit type.
WARPGEMM_HOST_DEVICE constexpr float largest_value(DataType type) {
  if (type == DataType::Int8) return 127;
  return type == DataType::Float8E4M3 ? 448 : 57344;
}

// Rows that were divided by their scales, and rounded. A scale is the absmax of its values over largest_value.
struct EightBits {
  Matrix values;
  Matrix scales;           // fp32, with a row for each row
  bool in_blocks = false;  // whether each packed::kScaledBlock columns have their own; otherwise there is one
};

// Quantizes a matrix, which must have at least one column, to 8 bits.
struct RowQuantization {
  int rows = 0, columns = 0;
  Matrix values;
  Matrix up;  // optional, for 16-bit values: then it quantizes activation(values) * up
  Activation activation = Activation::None;
  EightBits quantized;
};

// output[row, j] = input[row, orders[the row's group, j]], for 16-bit elements.
struct ColumnPermutation {
  int rows = 0, columns = 0;
  Matrix input, output;
  Matrix orders;  // int32
  int groups = 1;
  const int* ends = nullptr;  // of the groups of rows, rising; unused for one group
};

// The backward pass of a bias and an activation, over `rows` x `columns` of one matrix:
//   gradient = activation'(preactivation) * grad_output;  bias_gradient = the sum of gradient's rows.
struct BiasActivationBackward {
  int rows = 0, columns = 0;
  DataType type = DataType::Float16;  // of everything but `grad_output`, which may be fp32 beside a 16-bit type
  Matrix grad_output;
  Matrix preactivation;            // unused without an activation
  Matrix gradient, bias_gradient;  // each optional
  Activation activation = Activation::None;
};

}  // namespace warpgemm::pass
