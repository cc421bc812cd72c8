// The search for large float32 clouds with D <= 3. One tree holds every cloud of x and y, and a
// warp takes a leaf of one cloud, a point to a lane, through the boxes of the other. Such points
// need mostly the same leaves, so they share the walk.
#pragma once

#include "chamfer/tiles.cuh"
#include "spatial/walk.cuh"

namespace layerzoo::chamfer {

using Point = spatial::Point<float, 3>;
using Box = spatial::Box<float, 3>;
using Tree = spatial::Tree<float, 3>;
using Rank = spatial::Candidate<float>;

constexpr int kWalkWarps = 2;

// Where a cloud lies in the tree's batch, which has each pair's x and then its y.
struct Place {
  int cloud, start, length;

  __device__ Place(const Chamfer<float>& op, int side, int64_t pair)
      : cloud(2 * pair + side),
        start(op.batch[0].start(pair + side) + op.batch[1].start(pair)),
        length(op.counted(side, pair)) {}

  __device__ int64_t first_box(int level) const { return spatial::first_box(start, cloud, level); }
};

static __global__ void join_clouds(const __grid_constant__ Chamfer<float> op, PairTiling tiling,
                                   float* joined, int* starts, int* lengths) {
  const auto [pair, side, first_row] = tiling[blockIdx.x];
  const Place place(op, side, pair);
  if (first_row == 0 && threadIdx.x == 0) {
    starts[place.cloud] = place.start;
    lengths[place.cloud] = place.length;
  }
  const int64_t end = min(first_row + tiling.rows, int64_t{place.length}) * op.dimensions;
  for (int64_t i = first_row * op.dimensions + threadIdx.x; i < end; i += blockDim.x) {
    joined[place.start * op.dimensions + i] = op.point(side, pair, 0)[i];
  }
}

// No more than the squared distance between any two of their points, as that is rounded.
__device__ __forceinline__ float gap_between(const Box& a, const Box& b) {
  return spatial::sum_of_squares<3>([&](int axis) {
    return fmaxf(fmaxf(b.low[axis] - a.high[axis], a.low[axis] - b.high[axis]), 0.0f);
  });
}

// The children of one box, a lane to each.
struct Children {
  const Box* boxes;
  Box mine;
  float gap;         // between `mine` and the warp's own leaf
  uint32_t pending;  // neither entered nor ruled out

  __device__ Children(const Tree& tree, const Place& place, int level, int parent, const Box& own) {
    const int count = min(spatial::box_count(place.length, level) - parent * kWarp, kWarp);
    boxes = tree.levels[level] + place.first_box(level) + parent * kWarp;
    mine = boxes[min(spatial::lane_id(), count - 1)];
    gap = gap_between(own, mine);
    pending = kAllLanes >> (kWarp - count);
  }

  // Returns -1 if no child can improve on any lane's best. Otherwise some lane gets the child
  // nearest to it, so that scattered queries cost little more than a walk for each would.
  __device__ int take_next(const Point& query, Rank best) {
    const int lane = spatial::lane_id();
    const float worst = __uint_as_float(~spatial::warp_min(~best.bits));
    for (pending &= __ballot_sync(kAllLanes, gap <= worst); pending; pending &= pending - 1) {
      const Box box = boxes[__ffs(pending) - 1];
      const Rank bound = Rank::of(box.distance_to(query.x), box.lowest_index);
      const uint32_t interested = __ballot_sync(kAllLanes, bound < best);
      if (!interested) continue;
      Point leader;
      for (int axis = 0; axis < 3; ++axis) {
        leader.x[axis] = __shfl_sync(kAllLanes, query.x[axis], __ffs(interested) - 1);
      }
      const uint32_t distance = __float_as_uint(mine.distance_to(leader.x));
      const uint32_t key = pending >> lane & 1 ? distance / kWarp * kWarp + lane : ~0u;
      const int child = spatial::warp_min(key) % kWarp;
      pending &= ~(1u << child);
      return child;
    }
    return -1;
  }
};

// Returns the lane's nearest point, if one ranks before `best`.
__device__ __forceinline__ Rank walk_together(const Tree& tree, const Place& place, const Box& own,
                                              const Point& query, Rank best,
                                              Point (&staged)[kWarp]) {
  const int lane = spatial::lane_id();
  int top = 0;
  while (spatial::box_count(place.length, top) > kWarp) ++top;
  int level = top, parent = 0;
  uint32_t pending_above = 0;  // lane l keeps that of level l
  Children children(tree, place, level, parent, own);
  while (true) {
    const int child = children.take_next(query, best);
    if (child < 0) {
      if (level == top) return best;
      parent /= kWarp;
      children = Children(tree, place, ++level, parent, own);
      children.pending = __shfl_sync(kAllLanes, pending_above, level);
    } else if (level > 0) {
      if (lane == level) pending_above = children.pending;
      parent = parent * kWarp + child;
      children = Children(tree, place, --level, parent, own);
    } else {
      __syncwarp();
      staged[lane] = tree.points[(place.first_box(0) + parent * kWarp + child) * kWarp + lane];
      __syncwarp();
#pragma unroll
      for (const Point point : staged) {
        const Rank rank = Rank::of(spatial::squared_distance(query, point), point.index);
        if (rank < best) best = rank;
      }
    }
  }
}

// A tile is a warp's leaf.
static __global__ void __launch_bounds__(kWalkWarps* kWarp)
    walk_and_sum(const __grid_constant__ Chamfer<float> op,
                 const __grid_constant__ ChamferResult<float> result,
                 const __grid_constant__ Tree tree, PairTiling tiling, double* shares) {
  __shared__ Point staged[kWalkWarps][kWarp];
  const int64_t tile = global_thread() / kWarp;
  if (tile >= tiling.total) return;
  const auto [pair, side, first_row] = tiling[tile];
  const Place own(op, side, pair);
  int row = first_row + spatial::lane_id();
  int64_t nearest = -1;
  double term = 0;
  if (first_row < own.length) {
    const int64_t leaf = own.first_box(0) + first_row / kWarp;
    const Point query = tree.points[leaf * kWarp + spatial::lane_id()];
    // Nothing ranks before a distance of 0 at index 0, so such a lane asks for no box.
    const Rank start = Rank::of(query.is_finite() ? INFINITY : 0, 0);
    const Rank best = walk_together(tree, Place(op, 1 - side, pair), tree.levels[0][leaf], query,
                                    start, staged[threadIdx.x / kWarp]);
    if (row < own.length) {
      row = tree.order[own.start + row] - own.start;
      if (best < start) nearest = op.index_of(1 - side, pair, best.index);
      term = op.term(side, pair, row, best < start ? best.rank() : INFINITY, nearest);
    }
  }
  if (row < room_of(op.batch[side], pair)) result.nearest[side][op.row(side, pair, row)] = nearest;
  term = warp_sum(term);
  if (spatial::lane_id() == 0) shares[tile] = own.length ? term / own.length : 0;
}

// Neither cloud's capacity may be 0.
inline Shares walk_leaves(const Chamfer<float>& op, const ChamferResult<float>& result,
                          CudaRuntime& runtime) {
  const int64_t clouds = 2 * op.pairs(), rows = op.batch[0].rows + op.batch[1].rows;
  float* joined = runtime.scratch<float>(rows * op.dimensions);
  int *starts = runtime.scratch<int>(2 * clouds), *lengths = starts + clouds;
  const PairTiling copies(op.batch, 256);
  launch(join_clouds, {copies.total, copies.rows}, runtime, op, copies, joined, starts, lengths);

  const Batch batch{
      clouds, std::max(op.batch[0].capacity, op.batch[1].capacity), rows, {starts}, {lengths}};
  const Search search{.dtype = DType::kFloat32,
                      .dimensions = static_cast<int>(op.dimensions),
                      .query = joined,
                      .points = joined,
                      .query_batch = batch,
                      .batch = batch,
                      .k = 1};
  const Tree tree = spatial::build_tree<float, 3>(search, runtime);
  const Shares shares(op, kWarp, runtime);
  launch(walk_and_sum, {ceil_div(shares.tiling.total, kWalkWarps), kWalkWarps * kWarp}, runtime, op,
         result, tree, shares.tiling, shares.values);
  return shares;
}

}  // namespace layerzoo::chamfer
