// Eight consecutive elements of a matrix's row, the unit of the element-wise kernels.
#pragma once

#include <cstdint>
#include <type_traits>

#include "warpgemm/core/element.cuh"
#include "warpgemm/core/matrix.h"

namespace warpgemm::pass {

inline constexpr int kVectorElements = 8;

// Moved in wide accesses where the row allows, else one by one.
template <class Element>
struct alignas(sizeof(Element) == 1 ? kVectorElements : kVectorBytes) Vector {
  Element elements[kVectorElements];

  // Elements from `columns` on are zero.
  static WARPGEMM_DEVICE Vector load(const Matrix& matrix, Position at, int columns) {
    if (is_whole(matrix, at, columns)) return load_whole(matrix, at);
    const Element* from = matrix.at<Element>(at);
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) {
      vector.elements[i] = at.column + i < columns ? from[i * matrix.column_stride] : Element{};
    }
    return vector;
  }

  template <class Acc>
  static WARPGEMM_DEVICE Vector rounded(const Acc (&values)[kVectorElements]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) assign(vector.elements[i], values[i]);
    return vector;
  }

  // Whether the vector there lies inside the row, and can be moved in wide accesses.
  static WARPGEMM_DEVICE bool is_whole(const Matrix& matrix, Position at, int columns) {
    return matrix.column_stride == 1 && at.column + kVectorElements <= columns &&
           reinterpret_cast<std::uintptr_t>(matrix.at<Element>(at)) % alignof(Words) == 0;
  }

  static WARPGEMM_DEVICE Vector load_whole(const Matrix& matrix, Position at) {
    const Words words = *reinterpret_cast<const Words*>(matrix.at<Element>(at));
    return reinterpret_cast<const Vector&>(words);
  }

  // From an aligned address; or zeros.
  static WARPGEMM_DEVICE Vector load_if(bool is_inside, const Element* from) {
    Words words{};
    if (is_inside) words = *reinterpret_cast<const Words*>(from);
    return reinterpret_cast<const Vector&>(words);
  }

  WARPGEMM_DEVICE void store_whole(Element* to) const {
    *reinterpret_cast<Words*>(to) = *reinterpret_cast<const Words*>(this);
  }

  WARPGEMM_DEVICE void widen_to(float (&values)[kVectorElements]) const {
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) values[i] = widen(elements[i]);
  }

  // Elements from `columns` on are dropped.
  WARPGEMM_DEVICE void store(const Matrix& matrix, Position at, int columns) const {
    Element* to = matrix.at<Element>(at);
    if (is_whole(matrix, at, columns)) return store_whole(to);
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
};

// The aligned vector at an offset into a matrix of `Element` or of fp32; or zeros.
template <class Element>
WARPGEMM_DEVICE void load_as_floats(float (&values)[kVectorElements], bool is_inside, const Matrix& from,
                                    std::int64_t offset) {
  if (from.type == DataType::Float32) {
    Vector<float>::load_if(is_inside, static_cast<const float*>(from.data) + offset).widen_to(values);
  } else {
    Vector<Element>::load_if(is_inside, static_cast<const Element*>(from.data) + offset).widen_to(values);
  }
}

}  // namespace warpgemm::pass
