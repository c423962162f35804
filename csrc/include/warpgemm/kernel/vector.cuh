// Eight consecutive elements of a matrix's row, the unit of the element-wise kernels.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/core/element.cuh"
#include "warpgemm/core/problem.h"

namespace warpgemm::kernel {

inline constexpr int kVectorElements = 8;

// Moved in wide accesses where the row allows, else one by one.
template <class Element>
struct alignas(sizeof(Element) == 1 ? kVectorElements : kVectorBytes) Vector {
  Element elements[kVectorElements];

  // Elements from `columns` on are zero.
  static WARPGEMM_DEVICE Vector load(const Matrix& matrix, Position at, int columns) {
    const Element* from = matrix.at<Element>(at);
    if (is_whole(from, matrix, at, columns)) return from_words(*reinterpret_cast<const Words*>(from));
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      vector.elements[i] = at.column + i < columns ? from[i * matrix.column_stride] : Element{};
    }
    return vector;
  }

  // Elements from `columns` on are dropped.
  WARPGEMM_DEVICE void store(const Matrix& matrix, Position at, int columns) const {
    Element* to = matrix.at<Element>(at);
    if (is_whole(to, matrix, at, columns)) {
      *reinterpret_cast<Words*>(to) = *reinterpret_cast<const Words*>(this);
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      if (at.column + i < columns) to[i * matrix.column_stride] = elements[i];
    }
  }

 private:
  // The 16-bit types have copy constructors, which would move them one by one.
  struct Words {
    std::conditional_t<sizeof(Element) == 1, uint2, uint4[(sizeof(Element) + 1) / 2]> words;
  };

  static WARPGEMM_DEVICE Vector from_words(Words words) { return reinterpret_cast<const Vector&>(words); }

  static WARPGEMM_DEVICE bool is_whole(const Element* first, const Matrix& matrix, Position at, int columns) {
    return matrix.column_stride == 1 && at.column + kVectorElements <= columns &&
           reinterpret_cast<std::uintptr_t>(first) % alignof(Words) == 0;
  }
};

}  // namespace warpgemm::kernel
