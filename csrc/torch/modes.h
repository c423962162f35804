// The modes that `use_arch` and `batch_invariant` set.
#pragma once

#include <cstdint>
#include <optional>

#include "warpgemm/plan/request.h"

namespace warpgemm::ops {

// For the whole process: they must reach the threads that a model's work is handed to.
void set_modes(std::optional<std::int64_t> arch, bool batch_invariant);

// What a public op asks of the planner: its own arguments, and where they are silent, the modes. During a backward pass
// that includes the modes of the forward pass, so that a checkpoint is recomputed as it was first computed.
plan::Request request_under_modes(std::optional<std::int64_t> arch, bool batch_invariant);

// Raises if the request is for batch invariance, which ATen does not give.
void check_aten_may_run(const plan::Request& request, const char* cause);

}  // namespace warpgemm::ops
