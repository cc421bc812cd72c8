// The chamfer distance of each pair of clouds: the mean distance from a point to the nearest one of
// the other cloud, summed over both directions.
//
// Neighbours are those of spatial/search.h. A pair with an empty cloud gives 0 and is left out of a
// mean. A point that finds nothing, since it is not finite, makes the loss NaN or inf and gets a
// NaN gradient. One whose squared distances all overflow is searched for again, in larger units.
// The loss is summed in a fixed order.
#pragma once

#include <cmath>
#include <limits>

#include "common/distance.h"
#include "common/reduction.h"
#include "common/runtime.h"
#include "common/sorted_slots.h"
#include "packed/layout.h"

// For loops that hardly ever run, so that they take no registers from the kernel around them.
#ifdef __CUDA_ARCH__
#define LZ_ROLLED _Pragma("unroll 1")
#else
#define LZ_ROLLED
#endif

namespace layerzoo {

// Sides are 0 for x and 1 for y.
template <typename T>  // float or double
struct Chamfer {
  Batch batch[2];      // both padded, or both packed
  const T* points[2];  // (rows, D) each
  int64_t dimensions;  // D
  bool euclidean;      // else distances are squared
  Reduction reduction;

  // Shrinks the difference of any two finite numbers until its square fits.
  static constexpr T kShrink = sizeof(T) == 4 ? 0x1p-80 : 0x1p-530;

  LZ_INLINE int64_t pairs() const { return batch[0].clouds; }

  // The points of a side that count: none if the other cloud is empty.
  LZ_INLINE int64_t counted(int side, int64_t pair) const {
    const int64_t own = batch[side].length(pair);
    return batch[1 - side].length(pair) ? own : 0;
  }

  LZ_INLINE int64_t row(int side, int64_t pair, int64_t i) const {
    return batch[side].start(pair) + i;
  }

  // What is added to a cloud's own indices: those of a packed batch are its rows.
  LZ_INLINE int64_t first_index(int side, int64_t pair) const {
    return is_packed(batch[side]) ? batch[side].start(pair) : 0;
  }

  // The index of point j of a side, where -1 stays.
  LZ_INLINE int64_t index_of(int side, int64_t pair, int64_t j) const {
    return j < 0 ? j : first_index(side, pair) + j;
  }

  LZ_INLINE const T* point(int side, int64_t pair, int64_t i) const {
    return points[side] + row(side, pair, i) * dimensions;
  }

  LZ_INLINE T shrunk_squared_distance(const T* a, const T* b) const {
    T sum = 0;
    LZ_ROLLED
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      sum = add_square(sum, a[axis] * kShrink - b[axis] * kShrink);
    }
    return sum;
  }

  // What a point adds to its cloud's sum. If the search found nothing, `squared` is inf, and
  // `nearest` gets the index of a point that is too far away to square, if there is one.
  LZ_INLINE double term(int side, int64_t pair, int64_t i, T squared, int64_t& nearest) const {
    if (!std::isinf(squared)) return euclidean ? std::sqrt(squared) : squared;
    const T* own = point(side, pair, i);
    if (shrunk_squared_distance(own, own) != 0) {  // NaN, as the point is not finite
      LZ_ROLLED
      for (int64_t axis = 0; axis < dimensions; ++axis) squared += std::fabs(own[axis]);
      return squared;
    }
    const T* other = point(1 - side, pair, 0);
    LZ_ROLLED
    for (int64_t j = 0, count = batch[1 - side].length(pair); j < count; ++j) {
      const T distance = shrunk_squared_distance(own, other + j * dimensions);
      if (distance < squared) squared = distance, nearest = index_of(1 - side, pair, j);
    }
    constexpr double kGrow = 1.0 / kShrink;
    return euclidean ? std::sqrt(squared) * kGrow : squared * kGrow * kGrow;
  }
};

template <typename T>
struct ChamferResult {
  T* loss;              // a scalar, or (B,) without a reduction
  int64_t* nearest[2];  // for each row, the index of a point of the other cloud, or -1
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
