// The order in which points are sampled.
#pragma once

#include <cstring>
#include <limits>

#include "common/dtype.h"

namespace layerzoo {

// Distances are never negative, so their bit patterns order them, and integers compare faster.
template <typename Real>
using Bits = std::conditional_t<std::is_same_v<Real, float>, int32_t, int64_t>;

template <typename Real>
LZ_INLINE Bits<Real> bits_of(Real distance) {
  Bits<Real> bits;
  memcpy(&bits, &distance, sizeof bits);
  return bits;
}

// In place of a distance's bits: the point is taken, is not finite, or is padding.
constexpr int kUnavailable = -1;

template <typename Real>
constexpr Bits<Real> kInfiniteBits = sizeof(Real) == 4 ? 0x7f800000 : 0x7ff0000000000000;

// A point's squared distance to its nearest sample, and its index.
template <typename Real>
struct alignas(2 * sizeof(Real)) Key {
  Bits<Real> distance;
  uint32_t index;

  LZ_INLINE bool precedes(Key other) const {
    return (distance > other.distance) | ((distance == other.distance) & (index < other.index));
  }
};

template <typename Real>
LZ_INLINE bool is_finite_point(const Real* point, int dimensions) {
  Real zero = 0;
  for (int axis = 0; axis < dimensions; ++axis) zero += point[axis] * 0;
  return zero == 0;
}

// Whether the cloud's start can be its first sample. If not, all distances are infinite, and the
// tie goes to the first valid point.
template <typename Cloud>
LZ_INLINE bool has_valid_start(const Cloud& cloud, int dimensions) {
  return cloud.start >= 0 && cloud.start < cloud.length &&
         is_finite_point(cloud.points + cloud.start * dimensions, dimensions);
}

}  // namespace layerzoo
