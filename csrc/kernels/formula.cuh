// The products with a user's formula. Only their host code is built here: it prepares the parameters of a kernel that
// is compiled when a formula first needs it.
#pragma once

#include <algorithm>

#include "kernels/family.cuh"
#include "warpgemm/epilogue/formula_operands.h"
#include "warpgemm/kernel/compiled.h"
#include "warpgemm/kernel/formula_kernels.cuh"

namespace warpgemm::kernels {

// The kernel with that number in kernel/formula_kernels.cuh; or for a formula with tile inputs, `WithTiles`.
template <class Half, int Products, int Number, int WithTiles = Number>
struct CompiledAtRunTime {
  using Epilogue = epilogue::FormulaOperands<Products>;
  using Kernel = kernel::FormulaKernel<Number, Half, Epilogue>;
  using Arguments = typename Kernel::Arguments;

  static cudaError_t launch(const Problem& problem, const Epilogue& epilogue, const kernel::Queue& queue,
                            const Arguments& arguments) {
    const int tiles = Epilogue::Tiles::unpack(epilogue, [](const auto&... each) { return (int{bool{each}} + ...); });
    if constexpr (WithTiles != Number) {
      if (tiles > 0) return CompiledAtRunTime<Half, Products, WithTiles>::launch(problem, epilogue, queue, arguments);
    }
    return Kernel::launch_by(
        problem, epilogue, queue, arguments, [&](auto& params, Grid grid, const kernel::Queue& own) {
          std::size_t bytes = sizeof(params);
          // The parameters end with the tensor maps, inputs first. The formula's own kernel has none for absent inputs.
          if constexpr (requires { params.staged; }) {
            auto& [first_input, first_output, subtiles, whole_subtiles, maps] = params.staged;
            const int absent = epilogue::kMostOfEachSpan - tiles;
            std::shift_left(std::begin(maps) + tiles, std::end(maps), absent);
            first_output -= first_output < 0 ? 0 : absent;
            bytes -= absent * sizeof(CUtensorMap);
          }
          if (grid.blocks > 0)
            epilogue.kernels->launch({Number, &params, bytes, grid, Kernel::kThreads, Kernel::kSharedBytes}, own);
          return cudaSuccess;
        });
  }
};

template <class Half, int Products>
void add_formulas(auto& table) {
  const auto add_hopper = [&]<class... Kernels>() {
    (table.template add<Kernels>(describe_hopper<typename Kernels::Kernel>()), ...);
  };
  const auto add_mma_sync = [&]<class... Kernels>() {
    (table.template add<Kernels>(describe_multistage<typename Kernels::Kernel>(1024)), ...);
  };
  add_hopper.template operator()<CompiledAtRunTime<Half, Products, 0, 1>, CompiledAtRunTime<Half, Products, 3>,
                                 CompiledAtRunTime<Half, Products, 4>, CompiledAtRunTime<Half, Products, 5>>();
  if constexpr (Products == 1) add_hopper.template operator()<CompiledAtRunTime<Half, Products, 2>>();
  add_mma_sync.template operator()<CompiledAtRunTime<Half, Products, 6>, CompiledAtRunTime<Half, Products, 7>>();
}

WARPGEMM_FAMILY(formulas, fp16, bf16) {
  add_formulas<Half, 1>(table);
  add_formulas<Half, 2>(table);
}

}  // namespace warpgemm::kernels
