// How the generated source files, one for each family of kernels and dtype, fill the table when the library loads.
#pragma once

#include <tuple>

#include "warpgemm/core/problem.h"
#include "warpgemm/kernel/queue.h"
#include "warpgemm/plan/kernel.h"

namespace warpgemm::kernels {

// `epilogue` points to the epilogue that the kernel's description names.
using Launcher = cudaError_t (*)(const Problem&, const void* epilogue, const kernel::Queue&, SplitK, RuntimeTile);

struct Table {
  int family;  // its number. The table is sorted by these, since its order breaks the planner's ties

  template <class Kernel>
  void add(const plan::Kernel& description) const {
    add(description,
        [](const Problem& problem, const void* epilogue, const kernel::Queue& queue, SplitK split, RuntimeTile tile) {
          return Kernel::launch(problem, *static_cast<const Kernel::Epilogue*>(epilogue), queue,
                                std::get<typename Kernel::Arguments>(std::tuple(split, tile)));
        });
  }

  void add(const plan::Kernel& description, Launcher launcher) const;
};

}  // namespace warpgemm::kernels
