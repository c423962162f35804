// The architectures: what each has, as a tag type for templates and as a value for the planner.
#pragma once

#include <array>

#include "warpgemm/core/enums.h"
#include "warpgemm/core/macros.h"

namespace warpgemm::arch {

struct Features {
  Arch arch;
  int shared_kib;  // the most that one block can opt in to

  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr int capability() const { return static_cast<int>(arch); }
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr int shared_bytes() const { return shared_kib * 1024; }

  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_dp4a() const { return arch >= Arch::Sm61; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_wmma() const { return arch >= Arch::Sm70; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_mma_sync() const { return arch >= Arch::Sm75; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_async_copy() const { return arch >= Arch::Sm80; }

  // These belong to one architecture alone. Where there is tcgen05, every other instruction is far below its rate.
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_wgmma() const { return arch == Arch::Sm90; }
  [[nodiscard]] WARPGEMM_HOST_DEVICE constexpr bool has_tcgen05() const { return arch == Arch::Sm100; }
};

inline constexpr std::array<Features, 12> kArchitectures = {{
    {Arch::Sm50, 48},
    {Arch::Sm60, 48},
    {Arch::Sm61, 48},
    {Arch::Sm70, 96},
    {Arch::Sm72, 96},
    {Arch::Sm75, 64},
    {Arch::Sm80, 163},
    {Arch::Sm86, 99},
    {Arch::Sm89, 99},
    {Arch::Sm90, 227},
    {Arch::Sm100, 227},
    {Arch::Sm120, 99},
}};

// The features of the newest architecture that a compute capability, as 10 * major + minor, reaches.
constexpr Features features_of(int capability) {
  Features newest = kArchitectures.front();
  for (const Features& features : kArchitectures) {
    if (features.capability() <= capability) newest = features;
  }
  return newest;
}

constexpr Features features_of(Arch arch) { return features_of(static_cast<int>(arch)); }

// How many SMs clusters of a size can fill. A cluster lies within one GPC, and the number of SMs in each GPC varies
// from chip to chip. Assuming GPCs of 16 SMs and about a tenth lost, instead of asking the driver, gives every H100 the
// same plans, and the same bits.
constexpr int sms_in_clusters(int sm_count, int size) {
  if (size <= 2) return sm_count / size * size;
  const int usable = sm_count * 10 / 11;
  return ((usable / 16 * (16 / size)) + (usable % 16 / size)) * size;
}

template <Arch Value>
struct Tag {
  static constexpr Features kFeatures = features_of(Value);
  static constexpr int kMinCapability = kFeatures.capability();
  static constexpr int kSharedBytes = kFeatures.shared_bytes();
};

using Sm50 = Tag<Arch::Sm50>;
using Sm60 = Tag<Arch::Sm60>;
using Sm61 = Tag<Arch::Sm61>;
using Sm70 = Tag<Arch::Sm70>;
using Sm72 = Tag<Arch::Sm72>;
using Sm75 = Tag<Arch::Sm75>;
using Sm80 = Tag<Arch::Sm80>;
using Sm86 = Tag<Arch::Sm86>;
using Sm89 = Tag<Arch::Sm89>;
using Sm90 = Tag<Arch::Sm90>;
using Sm100 = Tag<Arch::Sm100>;
using Sm120 = Tag<Arch::Sm120>;

}  // namespace warpgemm::arch
