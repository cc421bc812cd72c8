// A warp's walk through the tree: depth first, the most promising box first, a lane to each child.
#pragma once

#include "spatial/query.cuh"

namespace layerzoo::spatial {

// A box that a walk has yet to enter. It ranks as the best point in it could, by distance and then
// by lowest index, which matters among duplicates and in every search by index.
//
// Several boxes may hold the query, and taking the smallest first halves the work. So `turn` is a
// box's size if it does, and otherwise its distance with the top bit set.
template <typename T>
struct alignas(2 * sizeof(T)) Waiting {
  using Bits = typename Candidate<T>::Bits;
  static constexpr Bits kOutside = Bits{1} << (8 * sizeof(Bits) - 1);
  static constexpr Bits kNever = ~Bits{0};

  Bits turn;
  uint32_t lowest_index;

  __device__ Candidate<T> best_case() const {
    return {lowest_index, max(turn, kOutside) - kOutside};
  }
};

// The boxes of each level above the one that a warp is on.
template <typename T>
using Pending = Waiting<T>[kMaxLevels][kWarp];

template <typename T, int D, bool kByIndex>
__device__ __forceinline__ void walk(const Tree<T, D>& tree, const Query<T, D>& query,
                                     Pending<T>& pending, WarpBest<T, kByIndex>& best) {
  using W = Waiting<T>;
  const uint32_t lane = lane_id();
  const auto ranked = [&](T distance, int index) {
    if (kByIndex) distance = distance < query.squared_radius ? 0 : kInfinity<T>;
    return Candidate<T>::of(distance, index);
  };
  const auto child_of = [&](uint32_t parent, int level) {
    const uint32_t child = parent * kWarp + lane, last = box_count(query.length, level) - 1;
    const Box<T, D> box =
        tree.levels[level][first_box(query.start, query.cloud, level) + min(child, last)];
    const Candidate<T> bound = ranked(box.distance_to(query.x), box.lowest_index);
    const auto turn = bound.bits == 0 ? __float_as_uint(box.size) : bound.bits | W::kOutside;
    return W{child > last ? W::kNever : turn, bound.index};
  };

  const uint32_t first_leaf = first_box(query.start, query.cloud, 0);
  const int top = max(31 - __clz(query.length - 1) - kWarpBits, 0) / kWarpBits;
  int level = top;
  uint32_t parent = 0;
  W box = child_of(parent, level);
  while (true) {
    bool is_next = box.best_case() < best.worst();
    if (!__any_sync(kAllLanes, is_next)) {
      if (level == top) return;
      parent /= kWarp;
      box = pending[++level][lane];
      continue;
    }
    if (!kByIndex) is_next &= box.turn == warp_min(is_next ? box.turn : W::kNever);
    const uint32_t child =
        warp_min(is_next ? box.lowest_index / kWarp * kWarp + lane : ~0u) % kWarp;
    if (lane == child) box.turn = W::kNever;
    if (level == 0) {
      const Point<T, D> point =
          tree.points[uint64_t{first_leaf + parent * kWarp + child} * kWarp + lane];
      best.offer(ranked(query.distance_to(point), point.index), point.index != query.skipped);
    } else {
      pending[level][lane] = box;
      parent = parent * kWarp + child;
      box = child_of(parent, --level);
    }
  }
}

}  // namespace layerzoo::spatial
