// The table while it is being filled. Each group of rows is compiled in a file of its own, so that they build in
// parallel.
#pragma once

#include <vector>

#include "kernels/table.h"

namespace warpgemm::kernels {

struct Rows {
  using Launcher = cudaError_t (*)(const Gemm&, const kernel::Queue&);

  std::vector<plan::Kernel> kernels;
  std::vector<Launcher> launchers;

  void add(const plan::Kernel& kernel, Launcher launcher) {
    kernels.push_back(kernel);
    launchers.push_back(launcher);
  }
};

void add_hopper_forward_fp16(Rows& rows);
void add_hopper_forward_bf16(Rows& rows);
void add_hopper_backward_fp16(Rows& rows);
void add_hopper_backward_bf16(Rows& rows);
void add_multistage_fp16(Rows& rows);
void add_multistage_bf16(Rows& rows);

}  // namespace warpgemm::kernels
