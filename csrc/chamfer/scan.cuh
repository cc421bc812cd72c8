// The search for small float32 clouds with D <= 3: one pass over all pairs of points, in both
// directions.
#pragma once

#include "chamfer/tiles.cuh"

namespace layerzoo::chamfer {

constexpr int kScanWarps = 8;
constexpr int kScanThreads = kScanWarps * kWarp;
constexpr int kLaneRows = 4;
constexpr int kScanRows = kLaneRows * kWarp;
constexpr int kGroup = 8;
constexpr int kStaged = 1024;

__device__ __forceinline__ float4 load_point(const float* cloud, int i, int dimensions) {
  const float* point = cloud + i * dimensions;
  return {point[0], dimensions > 1 ? point[1] : 0, dimensions > 2 ? point[2] : 0, 0};
}

__device__ __forceinline__ float distance_between(float4 a, float4 b) {
  return squared_norm(a.x - b.x, a.y - b.y, a.z - b.z);
}

// The nearest of a group of columns; which one it was is looked up once, for the winner.
struct Candidate {
  float distance;
  int group;
};

// Every warp holds all the tile's rows in registers, four to a lane, and takes its
// share of the other cloud, which is broadcast from shared memory.
static __global__ void __launch_bounds__(kScanThreads, 4)
    scan_and_sum(const __grid_constant__ Chamfer<float> op,
                 const __grid_constant__ ChamferResult<float> result, PairTiling tiling,
                 double* shares) {
  __shared__ float4 staged[kStaged];
  __shared__ Candidate candidates[kScanWarps][kScanRows];
  const auto [pair, side, first_row] = tiling[blockIdx.x];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, dimensions = op.dimensions;
  const int count = op.counted(side, pair);
  const int columns = first_row < count ? op.batch[1 - side].length(pair) : 0;
  const float *own = op.point(side, pair, 0), *other = op.point(1 - side, pair, 0);

  float4 rows[kLaneRows];
  Candidate best[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int i = first_row + r * kWarp + lane;
    rows[r] = i < count ? load_point(own, i, dimensions) : float4{};
    best[r] = {INFINITY, 0};
  }
  for (int first = 0; first < columns; first += kStaged) {
    const int present = min(columns - first, kStaged);
    __syncthreads();
#pragma unroll
    for (int j = threadIdx.x; j < kStaged; j += kScanThreads) {
      staged[j] = load_point(other, first + min(j, present - 1), dimensions);
    }
    __syncthreads();
    for (int j = warp * kGroup; j < present; j += kScanWarps * kGroup) {
      float least[kLaneRows];
#pragma unroll
      for (int member = 0; member < kGroup; ++member) {
        const float4 column = staged[j + member];
#pragma unroll
        for (int r = 0; r < kLaneRows; ++r) {
          const float distance = distance_between(rows[r], column);
          least[r] = member ? fminf(least[r], distance) : distance;  // fminf passes over NaN
        }
      }
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        if (least[r] < best[r].distance) best[r] = {least[r], first + j};
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) candidates[warp][r * kWarp + lane] = best[r];
  __syncthreads();

  const int i = first_row + threadIdx.x;
  double term = 0;
  if (threadIdx.x < kScanRows && i < room_of(op.batch[side], pair)) {
    int64_t nearest = -1;
    if (i < count) {
      Candidate winner = {INFINITY, 0};
      for (const auto& of_warp : candidates) {
        const Candidate next = of_warp[threadIdx.x];
        const bool wins_tie = next.distance == winner.distance && next.group < winner.group;
        if (next.distance < winner.distance || wins_tie) winner = next;
      }
      const float4 row = load_point(own, i, dimensions);
#pragma unroll
      for (int member = kGroup - 1; member >= 0; --member) {
        const int j = min(winner.group + member, columns - 1);
        const float distance = distance_between(row, load_point(other, j, dimensions));
        if (distance == winner.distance && distance < INFINITY) nearest = j;
      }
      nearest = op.index_of(1 - side, pair, nearest);
      term = op.term(side, pair, i, winner.distance, nearest);
    }
    result.nearest[side][op.row(side, pair, i)] = nearest;
  }
  term = block_sum(term);
  if (threadIdx.x == 0) shares[blockIdx.x] = count ? term / count : 0;
}

inline Shares scan_pairs(const Chamfer<float>& op, const ChamferResult<float>& result,
                         CudaRuntime& runtime) {
  const Shares shares(op, kScanRows, runtime);
  launch(scan_and_sum, {shares.tiling.total, kScanThreads}, runtime, op, result, shares.tiling,
         shares.values);
  return shares;
}

}  // namespace layerzoo::chamfer
