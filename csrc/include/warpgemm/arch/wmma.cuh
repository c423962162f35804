// WMMA: one warp loads, multiplies and stores fragments whose layout in registers is not documented.
//
// Strides count elements and span a multiple of 16 bytes; a matrix starts on a 32-byte boundary. A is M x K, B is K x
// N, and C and D are M x N.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/arch/ptx_text.h"
#include "warpgemm/arch/wmma_forms.cuh"

namespace warpgemm::arch {

enum class Space : std::uint8_t { Shared, Global };

enum class WmmaOperator : std::uint8_t {
  MultiplyAdd,
  MultiplyAddSaturate,  // for integers: the sum stops at the ends of int32, where it would otherwise wrap
  XorPopcount,          // for one bit: counts the places where a row and a column differ
  AndPopcount,          // for one bit, from Sm80: counts the places where both are set
};

// A lane's share of a matrix. The type records how it was loaded, since the multiply must be told the same.
template <class Word, int Count, class... LoadedAs>
struct WmmaFragment {
  static constexpr int kWords = Count;
  Word words[Count];
};

namespace detail {

enum class Role : char { A = 'a', B = 'b', C = 'c' };

// One of an instruction's matrices.
template <Role Which, class InstructionShape, class Element, MatrixLayout Layout>
struct WmmaMatrix {
  using Form = WmmaForm<InstructionShape, Element>;
  static_assert(Which == Role::C || WmmaElement<Element>::kBits >= 8 ||
                    Layout == (Which == Role::A ? MatrixLayout::RowMajor : MatrixLayout::ColumnMajor),
                "WMMA takes four-bit and one-bit operands only as a row-major A and a column-major B");

  using Stored = std::conditional_t<Which == Role::C, typename Form::Acc, typename WmmaElement<Element>::Stored>;
  using Fragment = std::conditional_t<
      Which == Role::C, WmmaFragment<typename Form::Acc, Form::kAccumulatorValues, InstructionShape>,
      WmmaFragment<typename Form::Word, Which == Role::A ? Form::kWordsA : Form::kWordsB, InstructionShape, Element,
                   std::integral_constant<Role, Which>, std::integral_constant<MatrixLayout, Layout>>>;

  static constexpr Text qualifiers(Space space) {
    return Text() + ".sync.aligned" + layout_name(Layout) + Form::kShapeName +
           (space == Space::Shared ? ".shared" : ".global") +
           (Which == Role::C ? Form::kSumName : WmmaElement<Element>::kName);
  }
};

template <Space From>
WARPGEMM_DEVICE std::uint64_t address_in(const void* pointer) {
  return From == Space::Shared ? __cvta_generic_to_shared(pointer) : __cvta_generic_to_global(pointer);
}

// Forms differ in how many registers they take, but an asm statement's operands are fixed. So each statement binds
// eight words a fragment to registers of its own, the spelled instruction names those that it needs, and ptxas drops
// the rest. fp64's registers are wider, and have statements of their own.
struct Words {
  std::uint32_t at[8] = {};

  Words() = default;

  template <class Fragment>
  WARPGEMM_DEVICE explicit Words(const Fragment& from) {
    memcpy(at, from.words, sizeof(from.words));
  }

  template <class Fragment>
  WARPGEMM_DEVICE void copy_to(Fragment& to) const {
    memcpy(to.words, at, sizeof(to.words));
  }
};

// clang-format off
#define WARPGEMM_BIND_8(constraint, words) constraint(words.at[0]), constraint(words.at[1]), constraint(words.at[2]), \
  constraint(words.at[3]), constraint(words.at[4]), constraint(words.at[5]), constraint(words.at[6]), constraint(words.at[7])
#define WARPGEMM_READ_D  " mov.b32 d0, %0; mov.b32 d1, %1; mov.b32 d2, %2; mov.b32 d3, %3;" \
                         " mov.b32 d4, %4; mov.b32 d5, %5; mov.b32 d6, %6; mov.b32 d7, %7; "
#define WARPGEMM_WRITE_D " mov.b32 %0, d0; mov.b32 %1, d1; mov.b32 %2, d2; mov.b32 %3, d3;" \
                         " mov.b32 %4, d4; mov.b32 %5, d5; mov.b32 %6, d6; mov.b32 %7, d7; "
#define WARPGEMM_READ_AB " mov.b32 a0, %8; mov.b32 a1, %9; mov.b32 a2, %10; mov.b32 a3, %11;"   \
                         " mov.b32 a4, %12; mov.b32 a5, %13; mov.b32 a6, %14; mov.b32 a7, %15;" \
                         " mov.b32 b0, %16; mov.b32 b1, %17; mov.b32 b2, %18; mov.b32 b3, %19;" \
                         " mov.b32 b4, %20; mov.b32 b5, %21; mov.b32 b6, %22; mov.b32 b7, %23; "
// clang-format on

template <Role Which, class InstructionShape, class Element, MatrixLayout Layout, Space From>
struct WmmaLoad {
  using Matrix = WmmaMatrix<Which, InstructionShape, Element, Layout>;
  using Fragment = typename Matrix::Fragment;
  using Stored = typename Matrix::Stored;
  static constexpr Text kText = Text() + "wmma.load." +
                                (Which == Role::A   ? "a"
                                 : Which == Role::B ? "b"
                                                    : "c") +
                                Matrix::qualifiers(From) + " " + register_list("d", Fragment::kWords);

  static WARPGEMM_DEVICE void issue(Fragment& to, const Stored* from, int stride) {
    require_capability<Matrix::Form::kMinCapability>();
    const std::uint64_t address = address_in<From>(from);
    if constexpr (std::is_same_v<Element, double>) {
      double words[2];
      asm volatile("{.reg .f64 d<2>; mov.f64 d1, 0d0000000000000000; %2, [%3], %4; mov.f64 %0, d0; mov.f64 %1, d1;}"
                   : "=d"(words[0]), "=d"(words[1])
                   : "C"(Spelling<WmmaLoad>::kValue), "l"(address), "r"(stride)
                   : "memory");
      memcpy(to.words, words, sizeof(to.words));
    } else {
      Words words;
      asm volatile("{.reg .b32 d<8>;" WARPGEMM_READ_D "%8, [%9], %10;" WARPGEMM_WRITE_D "}"
                   : WARPGEMM_BIND_8("+r", words)
                   : "C"(Spelling<WmmaLoad>::kValue), "l"(address), "r"(stride)
                   : "memory");
      words.copy_to(to);
    }
  }
};

}  // namespace detail

// Each has a `Fragment`, and `issue(fragment, pointer, stride)`. `Element` is the operands' type throughout; C and D
// have its accumulator type.
template <class InstructionShape, class Element, MatrixLayout Layout, Space From = Space::Shared>
using WmmaLoadA = detail::WmmaLoad<detail::Role::A, InstructionShape, Element, Layout, From>;

template <class InstructionShape, class Element, MatrixLayout Layout, Space From = Space::Shared>
using WmmaLoadB = detail::WmmaLoad<detail::Role::B, InstructionShape, Element, Layout, From>;

template <class InstructionShape, class Element, MatrixLayout Layout, Space From = Space::Shared>
using WmmaLoadC = detail::WmmaLoad<detail::Role::C, InstructionShape, Element, Layout, From>;

template <class InstructionShape, class Element, MatrixLayout Layout, Space To = Space::Shared>
struct WmmaStoreD {
  using Matrix = detail::WmmaMatrix<detail::Role::C, InstructionShape, Element, Layout>;
  using Fragment = typename Matrix::Fragment;
  using Stored = typename Matrix::Stored;
  static constexpr detail::Text kText = detail::Text() + "wmma.store.d" + Matrix::qualifiers(To) + " [to], " +
                                        detail::register_list("d", Fragment::kWords);

  static WARPGEMM_DEVICE void issue(const Fragment& from, Stored* to, int stride) {
    detail::require_capability<Matrix::Form::kMinCapability>();
    const std::uint64_t address = detail::address_in<To>(to);
    if constexpr (std::is_same_v<Element, double>) {
      asm volatile("{.reg .f64 d<2>; .reg .b64 to; mov.f64 d0, %0; mov.f64 d1, %1; mov.b64 to, %2; %3, %4;}" ::"d"(
                       from.words[0]),
                   "d"(from.words[1]), "l"(address), "C"(detail::Spelling<WmmaStoreD>::kValue), "r"(stride)
                   : "memory");
    } else {
      const detail::Words words(from);
      asm volatile("{.reg .b32 d<8>; .reg .b64 to;" WARPGEMM_READ_D
                   "mov.b64 to, %8; %9, %10;}" ::WARPGEMM_BIND_8("r", words),
                   "l"(address), "C"(detail::Spelling<WmmaStoreD>::kValue), "r"(stride)
                   : "memory");
    }
  }
};

// acc += a * b. It works on registers, so it has no memory space; the layouts are those that A and B were loaded with.
template <class InstructionShape, class ElementType, MatrixLayout LayoutA, MatrixLayout LayoutB,
          WmmaOperator Operator = WmmaOperator::MultiplyAdd>
struct WmmaMultiply {
  using Element = ElementType;
  using Form = WmmaForm<InstructionShape, Element>;
  using Shape = InstructionShape;
  using FragmentA = typename WmmaLoadA<Shape, Element, LayoutA>::Fragment;
  using FragmentB = typename WmmaLoadB<Shape, Element, LayoutB>::Fragment;
  using FragmentC = typename WmmaLoadC<Shape, Element, MatrixLayout::RowMajor>::Fragment;

  static constexpr bool kCounts = Operator == WmmaOperator::XorPopcount || Operator == WmmaOperator::AndPopcount;
  static constexpr bool kSaturates = Operator == WmmaOperator::MultiplyAddSaturate;
  static_assert(kCounts == std::is_same_v<Element, Bit>, "WMMA counts bits for one-bit operands, and only for them");
  static_assert(!kSaturates || std::is_integral_v<typename Form::Acc>, "WMMA saturates only integer sums");
  static constexpr int kMinCapability =
      Operator == WmmaOperator::AndPopcount ? Sm80::kMinCapability : Form::kMinCapability;

  using Architecture = Tag<static_cast<Arch>(kMinCapability)>;

  // fp16 is the one type that the instruction leaves unnamed.
  static constexpr const char* kOperandName = std::is_same_v<Element, Float16> ? "" : WmmaElement<Element>::kName;
  static constexpr detail::Text kText =
      detail::Text() + "wmma.mma" +
      (!kCounts                                ? ""
       : Operator == WmmaOperator::XorPopcount ? ".xor.popc"
                                               : ".and.popc") +
      ".sync.aligned" + detail::layout_name(LayoutA) + detail::layout_name(LayoutB) + Form::kShapeName +
      Form::kSumName + kOperandName + kOperandName + Form::kSumName + (kSaturates ? ".satfinite " : " ") +
      detail::register_list("d", Form::kAccumulatorValues) + "," + detail::register_list("a", Form::kWordsA) + "," +
      detail::register_list("b", Form::kWordsB) + "," + detail::register_list("d", Form::kAccumulatorValues);

  static WARPGEMM_DEVICE void issue(FragmentC& acc, const FragmentA& a, const FragmentB& b) {
    detail::require_capability<kMinCapability>();
    if constexpr (std::is_same_v<Element, double>) {
      asm volatile(
          "{.reg .f64 d<2>, a0, b0; mov.f64 d0, %0; mov.f64 d1, %1; mov.f64 a0, %2; mov.f64 b0, %3;"
          " %4; mov.f64 %0, d0; mov.f64 %1, d1;}"
          : "+d"(acc.words[0]), "+d"(acc.words[1])
          : "d"(a.words[0]), "d"(b.words[0]), "C"(detail::Spelling<WmmaMultiply>::kValue));
    } else {
      detail::Words sums(acc);
      const detail::Words left(a), right(b);
      asm volatile("{.reg .b32 d<8>, a<8>, b<8>;" WARPGEMM_READ_D WARPGEMM_READ_AB "%24;" WARPGEMM_WRITE_D "}"
                   : WARPGEMM_BIND_8("+r", sums)
                   : WARPGEMM_BIND_8("r", left), WARPGEMM_BIND_8("r", right),
                     "C"(detail::Spelling<WmmaMultiply>::kValue));
      sums.copy_to(acc);
    }
  }
};

#undef WARPGEMM_BIND_8
#undef WARPGEMM_READ_D
#undef WARPGEMM_WRITE_D
#undef WARPGEMM_READ_AB

}  // namespace warpgemm::arch
