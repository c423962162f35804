// The modes that `use_arch`, `use_aten_products` and `batch_invariant` set.
#pragma once

#include "ops/common/arguments.h"

namespace warpgemm::ops {

// What a public op asks of the planner: its own arguments, and where they are silent, the modes. During a backward pass
// that includes the modes of the forward pass, so that a checkpoint is recomputed as it was first computed.
plan::Request request_under_modes(std::optional<std::int64_t> arch, bool batch_invariant);

// The same, for an op that also takes an op_class.
inline plan::Request request_for(std::optional<std::int64_t> op_class, std::optional<std::int64_t> arch,
                                 bool batch_invariant, std::string_view op) {
  plan::Request request = request_under_modes(arch, batch_invariant);
  if (op_class) request.op_class = parse_op_class(*op_class, op);
  TORCH_CHECK_VALUE(request.op_class != OpClass::SparseTensorOp, "warpgemm.", op,
                    ": op_class SparseTensorOp cannot multiply dense operands; use TensorOp");
  return request;
}

// Raises if the request is for batch invariance, which ATen does not give.
inline void check_aten_may_run(const plan::Request& request, const char* cause) {
  TORCH_CHECK_VALUE(!request.batch_invariant, "warpgemm: batch_invariant() cannot be kept ", cause,
                    ", since ATen would multiply; make this call outside it");
}

inline bool is_under_torch_func() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

}  // namespace warpgemm::ops
