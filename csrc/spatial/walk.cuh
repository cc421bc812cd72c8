// A warp's walk through the tree: depth first, the most promising box first, a lane to each child.
//
// A box ranks as the best point in it could, by distance and then by lowest index. The index
// matters where distances tie, as among duplicates and in every search by index.
#pragma once

#include "spatial/query.cuh"

namespace layerzoo::spatial {

// For each level above the one that a warp is on, the boxes that it has yet to enter.
template <typename T>
using Pending = Candidate<T>[kMaxLevels][kWarp];

template <typename T, int D>
__device__ __forceinline__ T squared_distance(const Point<T, D>& point, const Box<T, D>& box) {
  return sum_of_squares<D>([&](int axis) {
    return fmax(fmax(box.low.x[axis] - point.x[axis], point.x[axis] - box.high.x[axis]), T{0});
  });
}

template <typename T, int D>
__device__ __forceinline__ void walk(const Tree<T, D>& tree, const Query<T, D>& query,
                                     bool by_index, Pending<T>& pending, WarpBest<T>& best) {
  const int lane = lane_id();
  const T squared_radius = query.squared_radius();
  const auto ranked = [&](T distance, int index) {
    if (by_index) distance = distance < squared_radius ? 0 : kInfinity<T>;
    return Candidate<T>::of(distance, index);
  };
  const auto child_of = [&](int parent, int level) {
    const int child = parent * kWarp + lane;
    if (child >= box_count(query.length, level)) return Candidate<T>::none();
    const Box<T, D> box = tree.levels[level][first_box(query.start, query.cloud, level) + child];
    return ranked(squared_distance(query.at, box), box.low.index);
  };

  const Point<T, D>* leaves = tree.points + first_box(query.start, query.cloud, 0) * kWarp + lane;
  const int top = max(31 - __clz(query.length - 1) - kWarpBits, 0) / kWarpBits;
  int level = top, parent = 0;
  Candidate<T> box = child_of(parent, level);
  while (true) {
    const Candidate<T> next = warp_min(box);
    if (!(next < best.worst())) {
      if (level == top) return;
      parent /= kWarp;
      box = pending[++level][lane];
      continue;
    }
    const bool is_next = box.index == next.index;
    const int entered = parent * kWarp + __ffs(__ballot_sync(kAllLanes, is_next)) - 1;
    if (is_next) box = Candidate<T>::none();
    if (level == 0) {
      const Point<T, D> point = leaves[entered * kWarp];
      best.offer(ranked(squared_distance(query.at, point), point.index),
                 point.index != query.skipped);
    } else {
      pending[level][lane] = box;
      parent = entered;
      box = child_of(parent, --level);
    }
  }
}

}  // namespace layerzoo::spatial
