// What `python -m warpgemm tune` has measured, for the GPUs that it describes.
#pragma once

#include <c10/core/Device.h>

#include "ops/introspection.h"

namespace warpgemm::ops {

// The profile, if there is one and it is of this GPU. That of another GPU gets one warning.
const Profile* profile_for(c10::DeviceIndex index, const plan::Machine& machine);

}  // namespace warpgemm::ops
