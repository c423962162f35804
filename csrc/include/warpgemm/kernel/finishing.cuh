// Finishes sums that are already in memory: adds up slices of K; or applies a gate or a derivative, for a gradient that
// no product of ours makes, and for the types and GPUs whose products have only the Linear epilogue.
#pragma once

#include <cstdint>

#include "warpgemm/arch/control.cuh"
#include "warpgemm/epilogue/activation.h"
#include "warpgemm/kernel/strided_grid.cuh"
#include "warpgemm/kernel/vector.cuh"

namespace warpgemm::kernel {

// A thread takes one vector of a row at a time.
template <class Element>
struct FinishingKernel : StridedGrid {
  using Sum = SumOf<Element>;
  using Math = epilogue::MathFor<Element>;
  using Parameters = Finishing;
  static constexpr int kMinBlocks = sizeof(Element) == 8 ? 1 : 2;

  static cudaError_t launch(const Finishing& problem, const Queue& queue) {
    return kernel::launch<FinishingKernel>(problem, grid_for(vectors(problem.gemm)), queue);
  }

  static WARPGEMM_DEVICE void run(const Finishing& problem, char* /*shared*/) {
    arch::follow_previous_grid();
    const Gemm& gemm = problem.gemm;
    const int per_row = ceil_div(gemm.n, kVectorElements);
    for (std::int64_t i = first_item(); i < vectors(gemm); i += item_stride()) {
      const Position at{0, static_cast<int>(i / per_row), static_cast<int>(i % per_row) * kVectorElements};
      if (gemm.fusion == Fusion::Linear) {
        add_slices(problem, at);
      } else {
        gemm.fusion == Fusion::Gated ? gate(problem, at) : differentiate(problem, at);
      }
    }
  }

 private:
  static WARPGEMM_HOST_DEVICE std::int64_t vectors(const Gemm& gemm) {
    return std::int64_t{gemm.m} * ceil_div(gemm.n, kVectorElements);
  }

  static WARPGEMM_DEVICE void add_slices(const Finishing& problem, Position at) {
    const Gemm& gemm = problem.gemm;
    Sum total[kVectorElements] = {};
#pragma unroll 4
    for (int slice = 0; slice < gemm.batch; ++slice) {
      const auto sums = Vector<Sum>::load(problem.sums, {slice, at.row, at.column}, gemm.n);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) total[i] += sums.elements[i];
    }
    Vector<Element> output;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) assign(output.elements[i], total[i]);
    output.store(gemm.output, at, gemm.n);
  }

  static WARPGEMM_DEVICE void gate(const Finishing& problem, Position at) {
    const Gemm& gemm = problem.gemm;
    const auto gate = Vector<Sum>::load(problem.sums, at, gemm.n), up = Vector<Sum>::load(problem.up_sums, at, gemm.n);
    Vector<Element> output;
    epilogue::with_activation<Math>(gemm.activation, [&](auto functor) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i)
        assign(output.elements[i], functor.forward(gate.elements[i]) * up.elements[i]);
    });
    output.store(gemm.output, at, gemm.n);
  }

  static WARPGEMM_DEVICE void differentiate(const Finishing& problem, Position at) {
    const Gemm& gemm = problem.gemm;
    const bool is_gated = gemm.fusion == Fusion::GatedDerivative;
    auto gradient = Vector<Element>::load(problem.sums, at, gemm.n);
    auto gate = Vector<Element>::load(gemm.preactivation, at, gemm.n);
    auto up = is_gated ? Vector<Element>::load(gemm.up_preactivation, at, gemm.n) : Vector<Element>{};
    epilogue::with_activation<Math>(gemm.activation, [&](auto functor) {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) {
        const auto result = epilogue::differentiate(functor, widen(gradient.elements[i]), widen(gate.elements[i]),
                                                    is_gated ? widen(up.elements[i]) : 1);
        assign(gradient.elements[i], result.of_gate);
        assign(up.elements[i], result.of_up);
        assign(gate.elements[i], result.hidden);
      }
    });
    gradient.store(gemm.output, at, gemm.n);
    if (is_gated) up.store(gemm.up_output, at, gemm.n);
    if (gemm.hidden) gate.store(gemm.hidden, at, gemm.n);
  }
};

}  // namespace warpgemm::kernel
