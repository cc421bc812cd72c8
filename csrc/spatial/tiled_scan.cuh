// The nearest points of small float32 clouds in three dimensions, the common case in networks.
//
// A warp measures a tile of 1024 points into its registers, 32 a lane. The k-th lowest of the
// lanes' minima bounds the k-th distance, and leaves few more than k candidates to be sorted.
#pragma once

#include <cfloat>

#include "spatial/query.cuh"

namespace layerzoo::spatial {

// 128 points, so that a lane loads an axis of its four at once: point 32 j + lane is x[.][lane][j].
struct PointGroup {
  static constexpr int kPerLane = 4;
  static constexpr int kSize = kPerLane * kWarp;
  Pack<float, kPerLane> x[3][kWarp];
};

// A block per group, and a thread per point.
static __global__ void make_groups(Search search, PointGroup* groups) {
  using P = Point<float, 3>;
  const auto [cloud, group] = locate_tile(search.batch, blockIdx.x, PointGroup::kSize);
  const int64_t index = group * PointGroup::kSize + threadIdx.x;
  P point = P::at(kInfinity<float>);
  if (index >= 0 && index < search.batch.length(cloud)) {
    const auto* points = static_cast<const float*>(search.points);
    point = P::read(points, search.batch.start(cloud) + index, search.dimensions);
  }
  if (!point.is_finite()) point = P::at(kInfinity<float>);
  for (int axis = 0; axis < 3; ++axis) {
    groups[blockIdx.x].x[axis][lane_id()][threadIdx.x / kWarp] = point.x[axis];
  }
}

// Offers point first + 32 j + lane for each bit j of a lane's `candidates`. They are gathered into
// full rounds and measured again, since registers can't be indexed.
__device__ __forceinline__ void offer_all(uint32_t candidates, int first,
                                          const Query<float, 3>& query, int (&queue)[kWarp],
                                          WarpBest<float, false>& best) {
  const int lane = lane_id();
  uint32_t lanes = __ballot_sync(kAllLanes, candidates != 0);
  while (lanes != 0) {
    int queued = 0;
#pragma unroll 1
    do {
      const int index = first + (__ffs(candidates) - 1) * kWarp + lane;
      if (candidates != 0) queue[queued + __popc(lanes & lanes_before())] = index;
      candidates &= candidates - 1;
      queued += __popc(lanes);
      lanes = __ballot_sync(kAllLanes, candidates != 0);
    } while (lanes != 0 && queued + __popc(lanes) <= kWarp);
    __syncwarp();
    const int index = queue[min(lane, queued - 1)];
    __syncwarp();
    const bool eligible = (lane < queued) & (index != query.skipped);
    best.offer(Candidate<float>::of(query.distance_to(index), index), eligible);
  }
}

__device__ __forceinline__ void scan_tiles(const PointGroup* groups, const Query<float, 3>& query,
                                           int (&queue)[kWarp], WarpBest<float, false>& best) {
  constexpr int kPerLane = 32, kGroups = kPerLane / PointGroup::kPerLane;
  const int lane = lane_id();
  for (int first = 0; first < query.length; first += kPerLane * kWarp, groups += kGroups) {
    float distance[kPerLane];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float* four = distance + group * PointGroup::kPerLane;
      if (first + group * PointGroup::kSize < query.length) {
        const auto& axes = groups[group].x;
        const auto x = axes[0][lane], y = axes[1][lane], z = axes[2][lane];
#pragma unroll
        for (int j = 0; j < PointGroup::kPerLane; ++j) {
          four[j] = squared_norm(x[j] - query.x[0], y[j] - query.x[1], z[j] - query.x[2]);
        }
      } else {
#pragma unroll
        for (int j = 0; j < PointGroup::kPerLane; ++j) four[j] = kInfinity<float>;
      }
    }
    if (query.filled() > 0) {  // what is already in the result must not lower the bound
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const auto candidate = Candidate<float>::of(distance[j], first + j * kWarp + lane);
        if (candidate < best.floor()) distance[j] = kInfinity<float>;
      }
    }

    float bound = fminf(best.worst().rank(), FLT_MAX);
    const int enough = best.count() + (query.skipped >= 0);
    if (first == 0 && enough <= kWarp) {
      float least = kInfinity<float>;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) least = fminf(least, distance[j]);
      least = enough == 1 ? __uint_as_float(warp_min(__float_as_uint(least)))
                          : __shfl_sync(kAllLanes, warp_sort(least), enough - 1);
      bound = fminf(bound, least);
    }

    uint32_t beyond = 0;  // collects the sign bits of bound - distance
#pragma unroll
    for (int j = kPerLane - 1; j >= 0; --j) {
      beyond = __funnelshift_l(__float_as_uint(bound - distance[j]), beyond, 1);
    }
    offer_all(~beyond, first, query, queue, best);
  }
}

}  // namespace layerzoo::spatial
