// Writes a packed or scaled weight out dense: for the input's gradient, which runs along the weight's other dimension,
// and for so many rows that unpacking it once is cheaper. It also compresses a dense gradient to the positions that a
// sparse weight keeps.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/pass/arguments.h"
#include "warpgemm/pass/strided_grid.cuh"
#include "warpgemm/pass/vector.cuh"

namespace warpgemm::pass {

WARPGEMM_DEVICE const std::uint32_t* metadata_at(const Problem& weight, Position at) {
  return weight.metadata.at<std::uint32_t>({0, at.column >> packed::group_bits(weight.group), at.row});
}

// What such a word says. Its scale is first rounded to the element's type, as the product's kernels round it.
template <class Element>
struct Group {
  AccOf<Element> scale;
  int zero_point;

  WARPGEMM_DEVICE explicit Group(std::uint32_t word) : zero_point(static_cast<std::int8_t>(word)) {
    Element rounded;
    assign(rounded, __uint_as_float(word & ~packed::kZeroPointMask));
    scale = widen(rounded);
  }
};

// A thread takes one vector of each of four dense rows, whose metadata is one vector. The values must have vector rows.
template <class Element>
struct UnpackInt4Kernel : StridedGrid {
  using Params = Unpacking;
  static constexpr int kMinBlocks = 2, kRows = 4;

  static cudaError_t launch(const Unpacking& args, const kernel::Queue& queue) {
    const std::int64_t items = std::int64_t{ceil_div(args.weight.n, kRows)} * ceil_div(args.weight.k, kVectorElements);
    return kernel::launch<UnpackInt4Kernel>(args, grid_for(items), queue);
  }

  static WARPGEMM_DEVICE void run(const Unpacking& args, char* /*shared*/) {
    const Problem& weight = args.weight;
    const int vectors = ceil_div(weight.k, kVectorElements);
    const Position at{0, static_cast<int>(first_item() / vectors) * kRows,
                      static_cast<int>(first_item() % vectors) * kVectorElements};
    arch::pdl_wait();
    if (at.row >= weight.n) return;
    struct Words {
      std::uint32_t words[4];
    };
    const auto load = [](const void* from) {
      const uint4 vector = *static_cast<const uint4*>(from);
      return Words{vector.x, vector.y, vector.z, vector.w};
    };
    const Words metadata = load(metadata_at(weight, at));
    Words blocks[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      blocks[row] = load(weight.b.row_start<char>(min(at.row + row, weight.n - 1)) + at.column / 32 * 16);
    const int shift = at.column % 32 / kVectorElements * 4;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Group<Element> group(metadata.words[row]);
      AccOf<Element> values[kVectorElements];
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        values[i] =
            (static_cast<int>(blocks[row].words[i / 2] >> (shift + i % 2 * 16) & 15) - group.zero_point) * group.scale;
      if (at.row + row < weight.n) Vector<Element>::rounded(values).store(args.dense, at.moved(row, 0), weight.k);
    }
  }
};

// For the other formats. A thread takes one vector of a dense row at a time.
template <class Element>
struct UnpackKernel : StridedGrid {
  using Params = Unpacking;
  static constexpr int kMinBlocks = 2;

  static cudaError_t launch(const Unpacking& args, const kernel::Queue& queue) {
    return kernel::launch<UnpackKernel>(args, grid_for(std::int64_t{args.weight.n} * per_row(args)), queue);
  }

  static WARPGEMM_DEVICE void run(const Unpacking& args, char* /*shared*/) {
    arch::pdl_wait();
    const Problem& weight = args.weight;
    const int vectors = per_row(args);
    const std::int64_t count = std::int64_t{weight.n} * vectors;
    for (std::int64_t i = first_item(); i < count; i += item_stride()) {
      const Position at{0, static_cast<int>(i / vectors), static_cast<int>(i % vectors) * kVectorElements};
      if (args.compresses) {
        compress(weight, at, Dense::load(args.dense, at, weight.k));
      } else if (weight.packing == Packing::Sparse) {
        spread(weight, at).store(args.dense, at, weight.k);
      } else {
        of_bytes(weight, args.scales, at).store(args.dense, at, weight.k);
      }
    }
  }

 private:
  using Dense = Vector<Element>;
  static constexpr int kKept = kVectorElements / 2;

  // Compressing writes the padding too.
  static WARPGEMM_HOST_DEVICE int per_row(const Unpacking& args) {
    const int k = args.weight.k;
    return args.compresses ? packed::value_count(Packing::Sparse, k) / kKept : ceil_div(k, kVectorElements);
  }

  // One byte describes the two groups of a vector.
  static WARPGEMM_DEVICE unsigned indices(const Problem& weight, Position at) {
    const auto* word = weight.metadata.at<std::uint64_t>({0, at.column / packed::kSparseGroup, at.row});
    return reinterpret_cast<const std::uint8_t*>(word)[at.column % packed::kSparseGroup / kVectorElements];
  }

  // Calls `use(value, column, whether it belongs there)` for each kept value and each column of its group: registers
  // cannot be indexed at run time.
  template <class Use>
  static WARPGEMM_DEVICE void each_kept(const Problem& weight, Position at, Use use) {
    const unsigned bits = indices(weight, at);
#pragma unroll
    for (int kept = 0; kept < kKept; ++kept) {
      Element& value = *weight.b.at<Element>({0, at.row, at.column / 2 + kept});
#pragma unroll
      for (int index = 0; index < 4; ++index) use(value, kept / 2 * 4 + index, (bits >> 2 * kept & 3) == index);
    }
  }

  static WARPGEMM_DEVICE Dense spread(const Problem& weight, Position at) {
    Dense dense{};
    each_kept(weight, at, [&](Element value, int column, bool is_it) {
      dense.elements[column] = is_it ? value : dense.elements[column];
    });
    return dense;
  }

  static WARPGEMM_DEVICE void compress(const Problem& weight, Position at, const Dense& dense) {
    each_kept(weight, at, [&](Element& value, int column, bool is_it) {
      if (is_it) value = dense.elements[column];
    });
  }

  static WARPGEMM_DEVICE Dense of_bytes(const Problem& weight, const Matrix& row_scales, Position at) {
    const auto bytes = Vector<std::int8_t>::load(weight.b, at, weight.k);
    AccOf<Element> scale;
    int zero_point = 0;
    if (weight.packing == Packing::Int8Groups) {
      const Group<Element> group(*metadata_at(weight, at));
      scale = group.scale, zero_point = group.zero_point;
    } else if (weight.packing == Packing::Float8Blocks) {
      scale = *weight.metadata.at<float>({0, at.row / packed::kScaledBlock, at.column / packed::kScaledBlock});
    } else {
      scale = *row_scales.at<float>({0, 0, at.row});
    }
    Dense dense;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      const float value = weight.b.type == DataType::Int8
                              ? bytes.elements[i] - zero_point
                              : widen(Float16(__nv_cvt_fp8_to_halfraw(bytes.elements[i], __NV_E4M3)));
      assign(dense.elements[i], value * scale);
    }
    return dense;
  }
};

}  // namespace warpgemm::pass
