// The parts of the standard library that the kernels' headers use. NVRTC has none, and a user need not have a toolkit.
// It is given empty files for the standard headers, and this one first.
#pragma once

#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#define INT32_MAX INT_MAX
#define INT32_MIN (-INT_MAX - 1)
#define NAN __int_as_float(0x7fffffff)
#define INFINITY __int_as_float(0x7f800000)
#define M_SQRT1_2 0.70710678118654752440

// NOLINTBEGIN
namespace std {

// <cstdint>
using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = uint64_t;
using size_t = uint64_t;

// clang-format off
// <type_traits> and <concepts>
template <class T, T Value> struct integral_constant {
  static constexpr T value = Value;
  constexpr operator T() const { return Value; }
};
using true_type = integral_constant<bool, true>;
using false_type = integral_constant<bool, false>;

template <bool First, class T, class U> struct conditional { using type = T; };
template <class T, class U> struct conditional<false, T, U> { using type = U; };
template <bool First, class T, class U> using conditional_t = typename conditional<First, T, U>::type;
template <class T> using type_identity_t = conditional_t<true, T, T>;

template <class T> struct remove_reference { using type = T; };
template <class T> struct remove_reference<T&> { using type = T; };
template <class T> struct remove_reference<T&&> { using type = T; };
template <class T> using remove_reference_t = typename remove_reference<T>::type;

template <class T, class U> inline constexpr bool is_same_v = false;
template <class T> inline constexpr bool is_same_v<T, T> = true;
template <class T> inline constexpr bool is_void_v = is_same_v<T, void>;
template <class T> inline constexpr bool is_class_v = __is_class(T);
template <class T> inline constexpr bool is_trivially_copyable_v = __is_trivially_copyable(T);
template <class T> inline constexpr bool is_integral_v = !__is_class(T) && requires(T value) { value << 1; };
template <class T> inline constexpr bool is_arithmetic_v = is_integral_v<T> || is_same_v<T, float> || is_same_v<T, double>;

template <class T> T&& declval();
template <class T, class U> concept same_as = is_same_v<T, U>;
template <class T, class U> concept convertible_to = requires { static_cast<U>(declval<T>()); };
template <class T, class Base> concept derived_from = __is_base_of(Base, T);

// <utility>
template <size_t... Indices> struct index_sequence {};
template <size_t Count, size_t... Indices> struct counted_down : counted_down<Count - 1, Count - 1, Indices...> {};
template <size_t... Indices> struct counted_down<0, Indices...> { using type = index_sequence<Indices...>; };
template <size_t Count> using make_index_sequence = typename counted_down<Count>::type;

// <algorithm>, <bit> and <cmath>
template <class T> constexpr T min(T first, T second) { return second < first ? second : first; }
template <class T> constexpr T max(T first, T second) { return first < second ? second : first; }
template <class T> constexpr T clamp(T value, T low, T high) { return min(max(value, low), high); }
template <class To, class From> To bit_cast(const From& from) { return reinterpret_cast<const To&>(from); }
constexpr bool has_single_bit(uint64_t bits) { return bits != 0 && (bits & (bits - 1)) == 0; }
constexpr int bit_width(uint64_t bits) { return bits == 0 ? 0 : 1 + bit_width(bits / 2); }
constexpr unsigned bit_ceil(unsigned value) { return value <= 1 ? 1 : 1U << bit_width(value - 1); }
constexpr int countr_zero(unsigned bits) { return bits == 0 ? 32 : bit_width(bits & -bits) - 1; }
using ::erf, ::exp, ::tanh;

// <array>, <optional> and <string_view>, for the host's part of the headers, which is parsed but never called.
template <class T, size_t Size> struct array {
  T elements[Size];

  constexpr T& operator[](size_t i) { return elements[i]; }
  constexpr const T& operator[](size_t i) const { return elements[i]; }
  constexpr T& at(size_t i) { return elements[i]; }
  constexpr const T& at(size_t i) const { return elements[i]; }
  constexpr const T& front() const { return elements[0]; }
  constexpr const T& back() const { return elements[Size - 1]; }
  constexpr T* begin() { return elements; }
  constexpr T* end() { return elements + Size; }
  constexpr const T* begin() const { return elements; }
  constexpr const T* end() const { return elements + Size; }
  bool operator==(const array&) const = default;
};
template <class T, class... Others> array(T, Others...) -> array<T, 1 + sizeof...(Others)>;

inline constexpr struct nullopt_t {} nullopt;
template <class T> struct optional { optional(T); optional(nullopt_t); };
struct string_view {
  const char* text;
  constexpr string_view(const char* literal) : text(literal) {}
};
// clang-format on

}  // namespace std
// NOLINTEND
