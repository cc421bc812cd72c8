// The chamfer distance of each pair of clouds: the mean distance from a point to the nearest one of
// the other cloud, summed over both directions.
//
// Neighbours are those of spatial/search.h. A pair with an empty cloud gives 0 and is left out of a
// mean. A point that finds nothing, since it is not finite, makes the loss NaN or inf and gets a
// NaN gradient. The loss is summed in a fixed order.
#pragma once

#include <cmath>
#include <limits>

#include "common/batch.h"
#include "common/distance.h"
#include "common/reduction.h"
#include "common/runtime.h"
#include "common/sorted_slots.h"

namespace layerzoo {

// Sides are 0 for x and 1 for y.
template <typename T>  // float or double
struct Chamfer {
  Batch batch[2];      // both padded
  const T* points[2];  // (B, N, D) and (B, M, D)
  int64_t dimensions;  // D
  bool euclidean;      // else distances are squared
  Reduction reduction;

  LZ_INLINE int64_t pairs() const { return batch[0].clouds; }

  // The points of a side that count: none if the other cloud is empty.
  LZ_INLINE int64_t counted(int side, int64_t pair) const {
    const int64_t own = batch[side].length(pair);
    return batch[1 - side].length(pair) ? own : 0;
  }

  LZ_INLINE int64_t row(int side, int64_t pair, int64_t i) const {
    return pair * batch[side].capacity + i;
  }

  LZ_INLINE const T* point(int side, int64_t pair, int64_t i) const {
    return points[side] + row(side, pair, i) * dimensions;
  }

  // What a point adds to its cloud's sum. The distance is inf if it found nothing.
  LZ_INLINE T term(int side, int64_t pair, int64_t i, T squared) const {
    if (std::isinf(squared)) {
      const T* own = point(side, pair, i);
      for (int64_t axis = 0; axis < dimensions; ++axis) squared += std::fabs(own[axis]);
    }
    return euclidean ? std::sqrt(squared) : squared;
  }
};

template <typename T>
struct ChamferResult {
  T* loss;              // a scalar, or (B,) without a reduction
  int64_t* nearest[2];  // (B, N) and (B, M): indices into the other cloud, or -1
};

template <typename T>
struct ChamferGradient {
  const T* upstream;  // like the loss
  const int64_t* nearest[2];
  SortedSlots sorted[2];  // of `nearest`. With them a GPU sums in a fixed order, as the CPU does.
  T* gradient[2];         // like the points
};

template <typename T>
void chamfer_distance(const Chamfer<T>& op, const ChamferResult<T>& result, CpuRuntime& runtime);
template <typename T>
void chamfer_distance(const Chamfer<T>& op, const ChamferResult<T>& result, CudaRuntime& runtime);

template <typename T>
void chamfer_backward(const Chamfer<T>& op, const ChamferGradient<T>& grads, CpuRuntime& runtime);
template <typename T>
void chamfer_backward(const Chamfer<T>& op, const ChamferGradient<T>& grads, CudaRuntime& runtime);

}  // namespace layerzoo
