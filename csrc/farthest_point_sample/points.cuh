// The two kinds of point that sampling in rounds works on, and a box around either.
#pragma once

#include "common/distance.h"

namespace layerzoo {

// Up to three dimensions, held in registers.
template <typename Real>
struct alignas(sizeof(Real) == 4 ? 16 : 8) SpatialPoint {
  static constexpr int kPerLane = 4;  // points of the cloud that a lane updates together
  static constexpr int kAtOnce = 2;   // samples that it measures them against, to hide latency
  static constexpr int kMaxWindow = sizeof(Real) == 4 ? 2048 : 1024;  // as fits in shared memory

  Real axes[3];

  SpatialPoint() = default;
  __device__ SpatialPoint(const Real* first, int64_t stride, int dimensions) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) axes[axis] = axis < dimensions ? first[axis * stride] : 0;
  }
  __device__ Real operator[](int axis) const { return axes[axis]; }
  __device__ void store(Real* destination, int stride, int dimensions) const {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (axis < dimensions) destination[axis * stride] = axes[axis];
    }
  }

  template <int kCount>
  __device__ void measure(const SpatialPoint (&others)[kCount], int,
                          Real (&distance)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const SpatialPoint& other = others[i];
      distance[i] = squared_norm(other[0] - axes[0], other[1] - axes[1], other[2] - axes[2]);
    }
  }
};

// More dimensions, left in memory.
template <typename Real>
struct FeaturePoint {
  static constexpr int kPerLane = 1, kAtOnce = 8, kMaxWindow = 512;

  const Real* first;
  int stride;

  FeaturePoint() = default;
  __device__ FeaturePoint(const Real* first, int stride, int) : first(first), stride(stride) {}
  __device__ Real operator[](int axis) const { return first[int64_t{axis} * stride]; }
  __device__ void store(Real* __restrict__ destination, int64_t step, int dimensions) const {
#pragma unroll 8
    for (int axis = 0; axis < dimensions; ++axis) destination[axis * step] = (*this)[axis];
  }

  template <int kCount>
  __device__ void measure(const FeaturePoint (&others)[kCount], int dimensions,
                          Real (&distance)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) distance[i] = 0;
#pragma unroll 4
    for (int axis = 0; axis < dimensions; ++axis) {
      const Real own = (*this)[axis];
#pragma unroll
      for (int i = 0; i < kCount; ++i) distance[i] = add_square(distance[i], others[i][axis] - own);
    }
  }
};

// Around the first three axes, whose share of a distance is a lower bound on it.
template <typename Real>
struct Box {
  Real low[3], high[3];

  template <typename Point>
  __device__ Real distance_to(const Point& point) const {
    Real gap[3];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      gap[axis] = max(max(low[axis] - point[axis], point[axis] - high[axis]), Real{0});
    }
    return squared_norm(gap[0], gap[1], gap[2]);
  }
};

}  // namespace layerzoo
