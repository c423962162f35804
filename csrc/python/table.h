// The kernel table and the cost model in Python, for `python -m warpgemm info` and `tune`, the tests and the
// benchmarks.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <string>
#include <tuple>

#include "warpgemm/plan/kernel.h"
#include "warpgemm/plan/planner.h"

namespace warpgemm::ops {

using NamedRates = std::map<std::string, double, std::less<>>;
using NamedWins = std::map<std::string, std::uint8_t, std::less<>>;

// Each map must have every name.
plan::Measurements measurements_from(const NamedRates& rates, const NamedWins& wins);

inline std::tuple<int, int, int> tile_of(const plan::Kernel& kernel) {
  return {kernel.tile_m, kernel.tile_n, kernel.tile_k};
}

void bind_table(pybind11::module_& module);

}  // namespace warpgemm::ops
