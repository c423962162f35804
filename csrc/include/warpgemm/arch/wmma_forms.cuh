// The table of WMMA's forms: which shapes each element type has, from which architecture, in how many registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/ptx_text.h"
#include "warpgemm/arch/tags.h"
#include "warpgemm/core/element.cuh"
#include "warpgemm/core/shape.h"

namespace warpgemm::arch {

// `Stored` is what a pointer to such elements points at. Those narrower than a byte are packed, lowest bits first.
template <class Element>
struct WmmaElement {
  static_assert(sizeof(Element) == 0,
                "WMMA has no such element type; it has Float16, BFloat16, TFloat32, double, "
                "int8_t, uint8_t, Int4, UInt4 and Bit");
};

#define WARPGEMM_WMMA_ELEMENT(Element, StoredType, bits, name, AccType, depth, From) \
  template <>                                                                        \
  struct WmmaElement<Element> {                                                      \
    using Stored = StoredType;                                                       \
    using Acc = AccType;                                                             \
    static constexpr int kBits = bits, kTileK = depth;                               \
    static constexpr int kMinCapability = From::kMinCapability;                      \
    static constexpr const char* kName = name;                                       \
  };

// clang-format off
//                    element       stored        bits  name     accumulator  K   from
WARPGEMM_WMMA_ELEMENT(Float16,      Float16,      16,   ".f16",  float,       16, Sm70)
WARPGEMM_WMMA_ELEMENT(std::int8_t,  std::int8_t,   8,   ".s8",   int,         16, Sm72)
WARPGEMM_WMMA_ELEMENT(std::uint8_t, std::uint8_t,  8,   ".u8",   int,         16, Sm72)
WARPGEMM_WMMA_ELEMENT(Int4,         std::uint8_t,  4,   ".s4",   int,         32, Sm75)
WARPGEMM_WMMA_ELEMENT(UInt4,        std::uint8_t,  4,   ".u4",   int,         32, Sm75)
WARPGEMM_WMMA_ELEMENT(Bit,          std::uint8_t,  1,   ".b1",   int,        128, Sm75)
WARPGEMM_WMMA_ELEMENT(BFloat16,     BFloat16,     16,   ".bf16", float,       16, Sm80)
WARPGEMM_WMMA_ELEMENT(TFloat32,     float,        32,   ".tf32", float,        8, Sm80)
WARPGEMM_WMMA_ELEMENT(double,       double,       64,   ".f64",  double,       4, Sm80)
// clang-format on

#undef WARPGEMM_WMMA_ELEMENT

template <class InstructionShape, class Element>
struct WmmaForm {
  using Traits = WmmaElement<Element>;
  static constexpr int kM = InstructionShape::kM, kN = InstructionShape::kN, kK = InstructionShape::kK;
  static constexpr bool kIsOblong = (kM == 32 && kN == 8) || (kM == 8 && kN == 32);
  static constexpr int kSide = kK == 16 || kK == 8 ? 16 : 8;
  static_assert(kK == Traits::kTileK && ((kM == kSide && kN == kSide) || (kK == 16 && kIsOblong)),
                "WMMA has no such shape for this element type; it has 16x16x16, 32x8x16 and 8x32x16 for 16-bit and "
                "8-bit types, 16x16x8 for tf32, 8x8x4 for fp64, 8x8x32 for four bits and 8x8x128 for one");

  using Acc = typename Traits::Acc;
  using Word = std::conditional_t<std::is_same_v<Element, double>, double, std::uint32_t>;
  static constexpr int kMinCapability = Traits::kMinCapability;

  // Lanes share a matrix evenly, except that fp16 keeps Volta's eight registers, which hold elements more than once.
  static constexpr int kWarpBits = kWarpSize * 8 * sizeof(Word);
  static constexpr int kWordsA = std::is_same_v<Element, Float16> ? 8 : kM * kK * Traits::kBits / kWarpBits;
  static constexpr int kWordsB = std::is_same_v<Element, Float16> ? 8 : kN * kK * Traits::kBits / kWarpBits;
  static constexpr int kAccumulatorValues = kM * kN / kWarpSize;

  static constexpr detail::Text kShapeName = detail::Text() + ".m" + kM + "n" + kN + "k" + kK;
  static constexpr const char* kSumName = std::is_integral_v<Acc> ? ".s32" : sizeof(Acc) == 4 ? ".f32" : ".f64";
};

namespace detail {

constexpr const char* layout_name(MatrixLayout layout) { return layout == MatrixLayout::RowMajor ? ".row" : ".col"; }

template <int Capability>
WARPGEMM_DEVICE void require_capability() {
#ifdef __CUDA_ARCH__
  static_assert(__CUDA_ARCH__ >= 10 * Capability, "this WMMA form needs a later architecture than is being compiled");
#endif
}

}  // namespace detail
}  // namespace warpgemm::arch
