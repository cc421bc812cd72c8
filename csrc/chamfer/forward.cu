// Each tile's share of its pair's loss comes from one fused pass for small clouds, and from two
// searches and a sum for the others. A last kernel adds the shares.
#include <cstdlib>

#include "chamfer/nearest.h"
#include "chamfer/tiles.cuh"

namespace layerzoo {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kLaneRows = 4;
constexpr int kFusedRows = kLaneRows * kWarp;
constexpr int kGroup = 8;
constexpr int kStaged = 1024;

bool is_small(const Chamfer<float>& op) {
  if (const char* forced = getenv("LZ_CHAMFER_FUSED")) return *forced == '1';
  const double n = op.batch[0].capacity, m = op.batch[1].capacity;
  return op.pairs() * n * m <= 4e8 + 1000 * op.pairs() * (n + m) && std::max(n, m) <= 32768;
}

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

// For D <= 3. Every warp holds all the tile's rows in registers, four to a lane, and takes its
// share of the other cloud, which is broadcast from shared memory.
__global__ void __launch_bounds__(kThreads, 4)
    search_and_sum(const __grid_constant__ Chamfer<float> op,
                   const __grid_constant__ ChamferResult<float> result, Tiling tiling,
                   double* shares) {
  __shared__ float4 staged[kStaged];
  __shared__ Candidate candidates[kWarps][kFusedRows];
  const auto [pair, side, first_row] = tiling.of_block();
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
    for (int j = threadIdx.x; j < kStaged; j += kThreads) {
      staged[j] = load_point(other, first + min(j, present - 1), dimensions);
    }
    __syncthreads();
    for (int j = warp * kGroup; j < present; j += kWarps * kGroup) {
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
  if (threadIdx.x < kFusedRows && i < op.batch[side].capacity) {
    int nearest = -1;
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
      term = op.term(side, pair, i, winner.distance);
    }
    result.nearest[side][op.row(side, pair, i)] = nearest;
  }
  term = block_sum(term);
  if (threadIdx.x == 0) shares[blockIdx.x] = count ? term / count : 0;
}

template <typename T>
__global__ void search_any_dimensions(const __grid_constant__ Chamfer<T> op, int side,
                                      int64_t* nearest, T* squared) {
  const int64_t row = global_thread();
  if (row < op.batch[side].rows) try_every_point(op, side, row, nearest, squared);
}

template <typename T>
__global__ void sum_tiles(const __grid_constant__ Chamfer<T> op, const T* x_squared,
                          const T* y_squared, Tiling tiling, double* shares) {
  const auto [pair, side, first_row] = tiling.of_block();
  const T* squared = side ? y_squared : x_squared;
  const int64_t count = op.counted(side, pair), end = min(first_row + tiling.rows, count);
  double sum = 0;
  for (int64_t i = first_row + threadIdx.x; i < end; i += blockDim.x) {
    sum += op.term(side, pair, i, squared[op.row(side, pair, i)]);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) shares[blockIdx.x] = count ? sum / count : 0;
}

// A block to a value of the loss.
template <typename T>
__global__ void sum_shares(const __grid_constant__ Chamfer<T> op, const double* shares,
                           int64_t count, T* loss) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum += shares[blockIdx.x * count + i];
  sum = block_sum(sum) / block_divisor(op);
  if (threadIdx.x == 0) loss[blockIdx.x] = sum;
}

template <typename T>
void add_shares(const Chamfer<T>& op, const Tiling& tiling, const double* shares, T* loss,
                CudaRuntime& runtime) {
  const bool per_pair = op.reduction == Reduction::kNone;
  launch(sum_shares<T>, {per_pair ? op.pairs() : 1, per_pair ? 128 : 512}, runtime, op, shares,
         per_pair ? tiling.of_pair : tiling.total, loss);
}

}  // namespace

template <typename T>
void chamfer_distance(const Chamfer<T>& op, const ChamferResult<T>& result, CudaRuntime& runtime) {
  if constexpr (std::is_same_v<T, float>) {
    if (op.dimensions <= 3 && is_small(op)) {
      const Tiling tiling(op, kFusedRows);
      double* shares = runtime.scratch<double>(tiling.total);
      launch(search_and_sum, {tiling.total, kThreads}, runtime, op, result, tiling, shares);
      return add_shares(op, tiling, shares, result.loss, runtime);
    }
  }
  T* squared[2];
  for (int side = 0; side < 2; ++side) {
    squared[side] = runtime.scratch<T>(op.batch[side].rows);
    if (op.dimensions <= kMaxSearchDimensions) {
      find_neighbors(nearest_search(op, side, result.nearest[side], squared[side]), runtime);
    } else {
      launch(search_any_dimensions<T>, thread_per_item(op.batch[side].rows, 64), runtime, op, side,
             result.nearest[side], squared[side]);
    }
  }
  const Tiling tiling(op, 4 * kThreads);
  double* shares = runtime.scratch<double>(tiling.total);
  launch(sum_tiles<T>, {tiling.total, kThreads}, runtime, op, squared[0], squared[1], tiling,
         shares);
  add_shares(op, tiling, shares, result.loss, runtime);
}

template void chamfer_distance(const Chamfer<float>&, const ChamferResult<float>&, CudaRuntime&);
template void chamfer_distance(const Chamfer<double>&, const ChamferResult<double>&, CudaRuntime&);

}  // namespace layerzoo
