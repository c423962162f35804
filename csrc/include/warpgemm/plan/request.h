// What a caller may ask of the planner.
#pragma once

#include <optional>

#include "warpgemm/core/problem.h"

namespace warpgemm::plan {

// In the place of an architecture, it asks for ATen's products with our passes around them. Exported programs hold it.
inline constexpr Arch kAtenProducts{0};

// Where a field is empty, the planner chooses.
struct Request {
  std::optional<OpClass> op_class;
  std::optional<Arch> arch;  // use only what this architecture has
  bool allows_tf32 = false;  // asking for tensor cores by op_class allows it too
  bool allows_split_k = true;
  bool batch_invariant = false;  // choose only among kernels that give a row the same bits
  std::optional<SplitK> split_k;
  std::optional<RuntimeTile> tile;

  bool operator==(const Request&) const = default;

  // Whether it names the kernels that must run. An op_class overrides kAtenProducts.
  [[nodiscard]] bool insists() const { return op_class || (arch && arch != kAtenProducts); }
};

}  // namespace warpgemm::plan
