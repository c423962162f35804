// What the planner knows of a GPU and of the build, and which compiled code the one runs of the other.
#pragma once

#include <optional>
#include <span>
#include <string>

namespace warpgemm::plan {

struct Device {
  int capability;  // 10 * major + minor
  int sm_count;
  int shared_bytes;  // the most that one block can opt in to

  bool operator==(const Device&) const = default;
};

// One form in which the library was compiled.
struct Target {
  int capability;
  bool is_ptx;  // else machine code; that for 9.0 is sm_90a, and the only form that has wgmma
};

// The form that the driver loads: the newest machine code of the device's own major version, else the newest PTX.
inline std::optional<Target> loaded_target(const Device& device, std::span<const Target> build) {
  std::optional<Target> best;
  for (const Target& target : build) {
    const bool runs =
        target.capability <= device.capability && (target.is_ptx || target.capability / 10 == device.capability / 10);
    if (!runs) continue;
    if (!best || (best->is_ptx == target.is_ptx ? target.capability > best->capability : best->is_ptx)) best = target;
  }
  return best;
}

// As TORCH_CUDA_ARCH_LIST writes it.
inline std::string capability_text(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

}  // namespace warpgemm::plan
