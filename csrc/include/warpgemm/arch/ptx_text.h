// Spells an instruction at compile time, for a family with too many forms to list.
#pragma once

#include <cstddef>
#include <utility>

namespace warpgemm::arch::detail {

struct Text {
  char characters[192] = {};
  std::size_t size = 0;

  constexpr Text operator+(const char* more) const {
    Text text = *this;
    while (*more != '\0') text.characters[text.size++] = *more++;
    return text;
  }

  constexpr Text operator+(const Text& more) const { return *this + more.characters; }

  constexpr Text operator+(int number) const {
    const char digit[] = {static_cast<char>('0' + number % 10), '\0'};
    return (number >= 10 ? *this + number / 10 : *this) + digit;
  }
};

// Such as {a0,a1,a2,a3}.
constexpr Text register_list(const char* name, int count) {
  Text text;
  for (int i = 0; i < count; ++i) text = text + (i == 0 ? "{" : ",") + name + i;
  return text + "}";
}

// `Form::kText` as the plain array that the "C" constraint of an asm statement takes.
template <class Form, class Indices = std::make_index_sequence<Form::kText.size>>
struct Spelling;

template <class Form, std::size_t... Index>
struct Spelling<Form, std::index_sequence<Index...>> {
  static constexpr char kValue[] = {Form::kText.characters[Index]..., '\0'};
};

}  // namespace warpgemm::arch::detail
