// Which products our kernels multiply on a GPU, and which are left to ATen, with our passes around them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

#include "warpgemm/core/problem.h"
#include "warpgemm/plan/kernel.h"

namespace warpgemm::plan {

// The first five are of 16-bit layers, and are decided apart for each band of rows. Each of the others has one answer
// for all sizes, since its op has several products that must go the same way.
enum class ProductKind : std::uint8_t {
  Forward,
  InputGradient,
  WeightGradient,
  FusedForward,
  FusedBackward,
  Loss,
  Experts,
  WideTypes,  // fp32, tf32 and fp64
};

inline constexpr std::array<std::string_view, 8> kProductKindNames = {
    "forward", "input gradient", "weight gradient", "fused forward", "fused backward", "loss", "experts", "wide types"};

// The most rows of each band but the last. A layer's rows are its tokens.
inline constexpr std::array kBandRows = {16, 64, 256, 1024, 4096};

// A bit for each band of each kind, which is set where our kernels win.
struct Wins {
  std::array<std::uint8_t, kProductKindNames.size()> bands{};

  static constexpr Wins everywhere() {
    Wins all;
    all.bands.fill(UINT8_MAX);
    return all;
  }

  bool operator==(const Wins&) const = default;

  [[nodiscard]] bool has(ProductKind kind, std::int64_t rows = 0) const {
    const auto band = std::ranges::lower_bound(kBandRows, rows) - kBandRows.begin();
    return (bands.at(static_cast<std::size_t>(kind)) >> band & 1U) != 0;  // NOLINT(bugprone-signed-bitwise)
  }

  // For a dense product of floats.
  [[nodiscard]] bool has(const Problem& problem, const EpilogueSummary& epilogue) const {
    if (size_of(problem.a.type) > 2) return has(ProductKind::WideTypes);
    if (problem.groups) return has(ProductKind::Experts);
    if (problem.has_limits()) return has(ProductKind::Loss);
    const auto is_transposed = [](const Matrix& operand) {
      return operand.row_stride == 1 && operand.column_stride > 1;
    };
    if (is_transposed(problem.a)) return has(ProductKind::WeightGradient, problem.k);
    const bool is_fused = epilogue.name != "linear" || epilogue.activation != Activation::None;
    const std::int64_t rows = std::int64_t{problem.batch} * problem.m;
    if (is_transposed(problem.b)) return has(is_fused ? ProductKind::FusedBackward : ProductKind::InputGradient, rows);
    return has(is_fused ? ProductKind::FusedForward : ProductKind::Forward, rows);
  }
};

// Whether PyTorch has a kernel for grouped products. Elsewhere it waits for the groups' sizes, and loops over them.
constexpr bool aten_has_grouped_kernel(int capability) { return capability / 10 == 9 || capability / 10 == 10; }

// For a GPU without a profile. Only the wgmma kernels have been measured against cuBLAS. Without them, ours take only
// the experts' products, on the GPUs where PyTorch would loop over the groups.
constexpr Wins presumed_wins(int capability, bool has_wgmma) {
  if (has_wgmma) return Wins::everywhere();
  Wins wins;
  wins.bands.at(static_cast<std::size_t>(ProductKind::Experts)) =
      aten_has_grouped_kernel(capability) || capability / 10 == 11 ? 0 : UINT8_MAX;
  return wins;
}

}  // namespace warpgemm::plan
