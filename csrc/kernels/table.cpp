// Holds the table of kernel instances.
#include "kernels/table.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "kernels/registry.h"

namespace warpgemm::kernels {
namespace {

// Parallel arrays, since the planner runs through the first at every call.
struct Instances {
  std::vector<plan::Kernel> kernels;
  std::vector<Launcher> launchers;
  std::vector<int> families;
};

Instances& instances() {
  static Instances all;
  return all;
}

}  // namespace

void Table::add(const plan::Kernel& description, Launcher launcher) const {
  auto& [kernels, launchers, families] = instances();
  const auto index = std::ranges::upper_bound(families, family) - families.begin();
  kernels.insert(kernels.begin() + index, description);
  launchers.insert(launchers.begin() + index, launcher);
  families.insert(families.begin() + index, family);
}

std::span<const plan::Kernel> table() { return instances().kernels; }

// setup.py defines both macros, as lists of compute capabilities.
std::span<const plan::Target> build_targets() {
  static const std::vector<plan::Target> targets = [] {
    std::vector<plan::Target> all;
    for (const int capability : std::initializer_list<int>{WARPGEMM_MACHINE_CODE}) {
      all.push_back({.capability = capability, .is_ptx = false});
    }
    for (const int capability : std::initializer_list<int>{WARPGEMM_PTX}) {
      all.push_back({.capability = capability, .is_ptx = true});
    }
    return all;
  }();
  return targets;
}

cudaError_t launch(const plan::Plan& plan, const Problem& problem, const void* epilogue, const kernel::Queue& queue) {
  return instances().launchers.at(plan.kernel - table().data())(problem, epilogue, queue, plan.split_k, plan.tile);
}

}  // namespace warpgemm::kernels
