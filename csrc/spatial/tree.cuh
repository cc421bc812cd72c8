// The GPU's tree over a batch of clouds. Each cloud's points are sorted along a Hilbert curve; 32
// in a row make a leaf, and 32 boxes in a row a box of the next level. So a warp measures a whole
// leaf or node at once, and child c of entry n is entry 32 n + c of the level below.
#pragma once

#include "common/cuda.cuh"
#include "packed/layout.h"
#include "spatial/point.h"
#include "spatial/search.h"

namespace layerzoo::spatial {

constexpr int kWarpBits = 5;
constexpr int kMaxLevels = 6;  // 32 boxes of the sixth level hold 2^35 points

// Around finite points only; with none, low is +inf and high is -inf.
template <typename T, int D>
struct alignas(16) Box {
  T low[D];
  int lowest_index;
  T high[D];
  float size;  // the squared diagonal

  static __device__ Box between(const Point<T, D>& low, const Point<T, D>& high) {
    Box box;
    for (int axis = 0; axis < D; ++axis) {
      box.low[axis] = low.x[axis];
      box.high[axis] = high.x[axis];
    }
    box.lowest_index = low.index;
    box.size = squared_distance(low, high);
    return box;
  }

  // No more than the squared distance to any point inside, as that is rounded.
  __device__ T distance_to(const T (&x)[D]) const {
    return sum_of_squares<D>(
        [&](int axis) { return fmax(fmax(low[axis] - x[axis], x[axis] - high[axis]), T{0}); });
  }
};

// A box of `level` holds up to 2^bits_of(level) points.
LZ_INLINE int bits_of(int level) { return kWarpBits * (level + 1); }
LZ_INLINE int box_count(int length, int level) { return ((length - 1) >> bits_of(level)) + 1; }

// Where a cloud's boxes start in their level. One spare place a cloud makes room for its last,
// partly filled box, so no prefix sum over the lengths is needed.
LZ_INLINE uint32_t first_box(int start, int cloud, int level) {
  return static_cast<uint32_t>(start >> bits_of(level)) + cloud;
}

__device__ __forceinline__ int cloud_of_row(const Batch& batch, int row) {
  if (!batch.starts) return static_cast<uint32_t>(row) / static_cast<uint32_t>(batch.capacity);
  return find_cloud(batch, row, [&](int cloud) { return batch.starts[cloud]; });
}

template <typename T, int D>
struct Tree {
  const int* order = nullptr;     // the batch's rows, each cloud's in curve order
  Point<T, D>* points = nullptr;  // 32 for each box of level 0
  Box<T, D>* levels[kMaxLevels] = {};
};

template <typename T, int D>
Tree<T, D> build_tree(const Search& search, CudaRuntime& runtime);

}  // namespace layerzoo::spatial
