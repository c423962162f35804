// What the Python module needs of the ops on CUDA, beyond the dispatcher.
#pragma once

#include "call.h"
#include "warpgemm/plan/explain.h"

namespace warpgemm::ops {

// The plan that `_gemm` follows for a call on its CUDA device, or would follow on a described one.
plan::Explanation explain_on_cuda(const Call& call);
plan::Explanation explain_on(const Call& call, const plan::Machine& machine);

// Runs a call on the kernel with this index in the table, whatever the planner would choose. The second result is the
// activation's argument if `saves`.
TensorPair run_kernel(const Call& call, std::size_t index, bool saves);

}  // namespace warpgemm::ops
