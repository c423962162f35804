// Writes a packed or scaled weight out dense, for a product that no kernel takes packed: above all the input's
// gradient, which runs along the weight's other dimension. In reverse, it keeps a sparse weight's places of a dense
// gradient.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/kernel/strided_grid.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

// A thread takes one vector of a dense row at a time.
template <class Element>
struct UnpackKernel : StridedGrid {
  using Parameters = Unpacking;
  static constexpr int kMinBlocks = 2;

  static cudaError_t launch(const Unpacking& problem, const Queue& queue) {
    return kernel::launch<UnpackKernel>(problem, grid_for(std::int64_t{problem.gemm.n} * per_row(problem)), queue);
  }

  static WARPGEMM_DEVICE void run(const Unpacking& problem, char* /*shared*/) {
    arch::follow_previous_grid();
    const Gemm& gemm = problem.gemm;
    const int vectors = per_row(problem);
    const std::int64_t count = std::int64_t{gemm.n} * vectors;
    for (std::int64_t i = first_item(); i < count; i += item_stride()) {
      const Position at{0, static_cast<int>(i / vectors), static_cast<int>(i % vectors) * kVectorElements};
      if (problem.is_reversed) {
        keep(gemm, at, Dense::load(problem.dense, at, gemm.k));
      } else if (gemm.packing == Packing::Sparse) {
        spread(gemm, at).store(problem.dense, at, gemm.k);
      } else {
        (gemm.packing == Packing::Int4 ? of_nibbles(gemm, at) : of_bytes(gemm, at)).store(problem.dense, at, gemm.k);
      }
    }
  }

 private:
  using Dense = Vector<Element>;
  static constexpr int kKept = kVectorElements / 2;

  // In reverse, the padding is written too.
  static WARPGEMM_HOST_DEVICE int per_row(const Unpacking& problem) {
    const int k = problem.gemm.k;
    return problem.is_reversed ? packed::value_count(Packing::Sparse, k) / kKept : ceil_div(k, kVectorElements);
  }

  // One byte describes the two groups of a vector.
  static WARPGEMM_DEVICE unsigned places(const Gemm& gemm, Position at) {
    const auto* word = gemm.metadata.at<std::uint64_t>({0, at.column / packed::kSparseGroup, at.row});
    return reinterpret_cast<const std::uint8_t*>(word)[at.column % packed::kSparseGroup / kVectorElements];
  }

  // Calls `use(value, column, whether it belongs there)` for each kept value and each column of its group: registers
  // cannot be indexed at run time.
  template <class Use>
  static WARPGEMM_DEVICE void each_kept(const Gemm& gemm, Position at, Use use) {
    const unsigned bits = places(gemm, at);
#pragma unroll
    for (int kept = 0; kept < kKept; ++kept) {
      Element& value = *gemm.b.at<Element>({0, at.row, at.column / 2 + kept});
#pragma unroll
      for (int place = 0; place < 4; ++place) use(value, kept / 2 * 4 + place, (bits >> 2 * kept & 3) == place);
    }
  }

  static WARPGEMM_DEVICE Dense spread(const Gemm& gemm, Position at) {
    Dense dense{};
    each_kept(gemm, at, [&](Element value, int column, bool is_it) {
      dense.elements[column] = is_it ? value : dense.elements[column];
    });
    return dense;
  }

  static WARPGEMM_DEVICE void keep(const Gemm& gemm, Position at, const Dense& dense) {
    each_kept(gemm, at, [&](Element& value, int column, bool is_it) {
      if (is_it) value = dense.elements[column];
    });
  }

  // The scale is first rounded to the element's type, as the product's kernels round it.
  static WARPGEMM_DEVICE Dense of_nibbles(const Gemm& gemm, Position at) {
    const auto word = *gemm.metadata.at<std::uint32_t>({0, at.column >> packed::group_bits(gemm.group), at.row});
    Element scale;
    assign(scale, __uint_as_float(word & ~packed::kZeroPointMask));
    const auto zero = static_cast<int>(word & packed::kZeroPointMask);
    const int j = at.column % 32 / kVectorElements;
    Dense dense;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      const int byte = *gemm.b.at<std::uint8_t>({0, at.row, at.column / 32 * 16 + 2 * i + j / 2});
      assign(dense.elements[i], ((byte >> j % 2 * 4 & 15) - zero) * widen(scale));
    }
    return dense;
  }

  static WARPGEMM_DEVICE Dense of_bytes(const Gemm& gemm, Position at) {
    const auto bytes = Vector<std::int8_t>::load(gemm.b, at, gemm.k);
    const SumOf<Element> scale = *gemm.b_scale.at<float>({0, 0, at.row});
    Dense dense;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      const float value = gemm.b.type == DataType::Int8
                              ? bytes.elements[i]
                              : widen(Float16(__nv_cvt_fp8_to_halfraw(bytes.elements[i], __NV_E4M3)));
      assign(dense.elements[i], value * scale);
    }
    return dense;
  }
};

}  // namespace warpgemm::kernel
