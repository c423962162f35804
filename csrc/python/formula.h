// The kernels of users' formulas in Python, for warpgemm/_epilogue.
#pragma once

#include <pybind11/pybind11.h>

namespace warpgemm::ops {

void bind_formulas(pybind11::module_& module);

}  // namespace warpgemm::ops
