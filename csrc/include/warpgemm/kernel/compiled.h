// Kernels that are compiled at run time, as the code that was compiled beforehand sees them.
#pragma once

#include <cstddef>

#include "warpgemm/core/shape.h"
#include "warpgemm/kernel/queue.h"

namespace warpgemm::kernel {

// All the kernels of one formula.
class CompiledKernels {  // NOLINT(cppcoreguidelines-special-member-functions)
 public:
  static constexpr int kPass = -1;

  struct Launch {
    int number;  // of the kernel in kernel/formula_kernels.cuh; or kPass
    void* params;
    std::size_t params_bytes;
    Grid grid;
    int threads, shared_bytes;
  };

  virtual ~CompiledKernels() = default;

  // It compiles the kernel if need be, and throws if anything fails.
  virtual void launch(const Launch& launch, const Queue& queue) = 0;
};

}  // namespace warpgemm::kernel
