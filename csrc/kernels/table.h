// The kernels that this build holds. This header needs neither nvcc nor torch.
#pragma once

#include <span>

#include "kernels/passes.h"
#include "warpgemm/plan/device.h"
#include "warpgemm/plan/planner.h"

namespace warpgemm::kernels {

std::span<const plan::Kernel> table();
std::span<const plan::Target> build_targets();

// The plan's kernel is an element of table(), and `epilogue` points to an epilogue of the type that it names.
cudaError_t launch(const plan::Plan& plan, const Problem& problem, const void* epilogue, const kernel::Queue& queue);

}  // namespace warpgemm::kernels
