// The public ops' arguments, reduced to a Call.
#pragma once

#include "call.h"

namespace warpgemm::ops {

inline bool is_dense(const Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

// The architecture, for the whole process, of public ops that are not given one.
void set_arch(std::optional<std::int64_t> arch);

// The Call that `linear` makes for these arguments, under the current autocast state.
Call linear_call(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const OptionalTensor& residual,
                 std::optional<std::string_view> activation, std::optional<at::ScalarType> out_dtype,
                 std::optional<std::int64_t> op_class, std::optional<std::int64_t> arch);

}  // namespace warpgemm::ops
