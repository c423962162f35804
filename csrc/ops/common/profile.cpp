// Holds the profile of the process.
#include "ops/common/profile.h"

#include <ATen/cuda/CUDAContextLight.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "ops/common/gpu.h"

namespace warpgemm::ops {
namespace {

std::atomic<const Profile*> current_profile, warned_profile;

// Such as "NVIDIA L4 with sm_89 code".
std::string identity_of(c10::DeviceIndex index, const plan::Machine& machine) {
  const std::optional<plan::Target> loaded = plan::loaded_target(machine.device, machine.build);
  const std::string name = static_cast<const char*>(at::cuda::getDeviceProperties(index)->name);
  return loaded ? c10::str(name, " with ", loaded->is_ptx ? "compute_" : "sm_", loaded->capability, " code") : name;
}

}  // namespace

// Another thread may still be planning with an earlier profile, so none is ever freed.
void set_profile(std::optional<Profile> profile) {
  static std::mutex mutex;
  static std::deque<Profile> all;
  const std::scoped_lock lock(mutex);
  current_profile = profile ? &all.emplace_back(*std::move(profile)) : nullptr;
}

GpuSummary summarize_gpu(c10::DeviceIndex index) {
  const plan::Machine machine = describe_machine(index);
  return {identity_of(index, machine), machine.device, plan::loaded_target(machine.device, machine.build)};
}

std::pair<bool, bool> routes_on(c10::DeviceIndex index) {
  const plan::Machine machine = describe_machine(index);
  const bool has_code = plan::loaded_target(machine.device, machine.build).has_value();
  return {has_code, has_code && machine.wins().bands.at(static_cast<std::size_t>(plan::ProductKind::Forward)) != 0};
}

const Profile* profile_for(c10::DeviceIndex index, const plan::Machine& machine) {
  const Profile* profile = current_profile.load(std::memory_order_acquire);
  if (profile == nullptr) return nullptr;
  static thread_local std::tuple<const Profile*, c10::DeviceIndex, int> compared;
  static thread_local bool is_its_own = false;
  if (const std::tuple now(profile, index, machine.device.capability); now != compared) {
    compared = now;
    const std::string identity = identity_of(index, machine);
    is_its_own = identity == profile->gpu;
    if (!is_its_own && warned_profile.exchange(profile) != profile) {
      TORCH_WARN("warpgemm ignores its profile, which is of ", profile->gpu, ", on ", identity,
                 ". `python -m warpgemm tune` makes a new one.");
    }
  }
  return is_its_own ? profile : nullptr;
}

}  // namespace warpgemm::ops
