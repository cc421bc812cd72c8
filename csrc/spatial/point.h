// A point with its index, and its distances.
#pragma once

#include <limits>

#include "common/distance.h"

namespace layerzoo::spatial {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
constexpr int kNoIndex = std::numeric_limits<int>::max();

template <typename T, int D>
struct alignas(16) Point {
  T x[D];
  int index;

  static LZ_INLINE Point read(const T* cloud, int index, int dimensions) {
    Point point;
    // In bytes and unsigned, a GPU gets the address in one instruction.
    const uint64_t offset =
        uint64_t{static_cast<uint32_t>(index)} * static_cast<uint32_t>(dimensions * sizeof(T));
    const T* row = reinterpret_cast<const T*>(reinterpret_cast<const char*>(cloud) + offset);
    for (int axis = 0; axis < D; ++axis) point.x[axis] = axis < dimensions ? row[axis] : T{0};
    point.index = index;
    return point;
  }

  // At +inf, it fills spare places, where no search finds it.
  static LZ_INLINE Point at(T value) {
    Point point;
    for (int axis = 0; axis < D; ++axis) point.x[axis] = value;
    point.index = kNoIndex;
    return point;
  }

  LZ_INLINE bool is_finite() const {
    T zero = 0;
    for (int axis = 0; axis < D; ++axis) zero += x[axis] * 0;
    return zero == 0;
  }
};

// The squared length of the vector (offset(0), ..., offset(D - 1)).
template <int D, typename Offset>
LZ_INLINE auto sum_of_squares(const Offset& offset) {
  auto sum = squared_norm(offset(0), offset(1), offset(2));
  for (int axis = 3; axis < D; ++axis) sum = add_square(sum, offset(axis));
  return sum;
}

template <typename T, int D>
LZ_INLINE T squared_distance(const Point<T, D>& a, const Point<T, D>& b) {
  return sum_of_squares<D>([&](int axis) { return a.x[axis] - b.x[axis]; });
}

}  // namespace layerzoo::spatial
