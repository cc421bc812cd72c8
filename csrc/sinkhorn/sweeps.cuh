// The two ways in which a block updates `kRows` potentials. Neither stores a score: a running peak
// rescales the sum of weights as it rises.
#pragma once

#include "common/cuda.cuh"
#include "sinkhorn/solver.h"

namespace layerzoo {

constexpr int kSweepWarps = 8;
constexpr int kSweepThreads = kSweepWarps * kWarp;

__device__ __forceinline__ float weight_of(float x) {
  float power;  // exp2f spends three more instructions on denormal results
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ double weight_of(double x) { return exp2(x); }

// float32 with D <= 3. Every warp holds all the block's rows in registers, four to a lane, and
// takes its share of the columns, which are broadcast from shared memory.
struct TiledSweep {
  using Value = float;
  static constexpr int kLaneRows = 4;
  static constexpr int kRows = kLaneRows * kWarp;
  static constexpr int kGroup = 8;  // columns to one rescaling
  static constexpr int kStaged = 1024;

  struct Sum {
    float peak, weight;
    float3 offset;
  };
  union Shared {
    float4 columns[kStaged];  // x, y, z and potential
    Sum sums[kSweepWarps][kRows];
  };

  static __device__ void run(const Softmin<float>& task, int64_t first_row) {
    __shared__ Shared shared;
    if (task.slopes) {
      sweep<true>(task, first_row, shared);
    } else {
      sweep<false>(task, first_row, shared);
    }
  }

 private:
  static __device__ float3 load(const Softmin<float>& task, const float* points, int64_t i) {
    const float* point = points + i * task.dimensions;
    return {point[0] * task.inverse_unit, task.dimensions > 1 ? point[1] * task.inverse_unit : 0,
            task.dimensions > 2 ? point[2] * task.inverse_unit : 0};
  }

  // Makes `peak`, which is no lower than the sum's own, the score that has weight 1.
  static __device__ __forceinline__ void rescale(Sum& sum, float peak, float sharpness) {
    const float decay = weight_of((sum.peak - peak) * sharpness);
    sum = {peak,
           sum.weight * decay,
           {sum.offset.x * decay, sum.offset.y * decay, sum.offset.z * decay}};
  }

  template <bool kWithSlopes>
  static __device__ __forceinline__ void add_group(Sum& sum, float3 row,
                                                   const float4 (&columns)[kGroup],
                                                   float sharpness) {
    float3 offsets[kGroup];
    float scores[kGroup], peak = sum.peak;
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const float3 d =
          offsets[j] = {row.x - columns[j].x, row.y - columns[j].y, row.z - columns[j].z};
      scores[j] = fmaf(-d.z, d.z, fmaf(-d.y, d.y, fmaf(-d.x, d.x, columns[j].w)));
      peak = fmaxf(peak, scores[j]);
    }
    rescale(sum, peak, sharpness);
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const float weight = weight_of((scores[j] - peak) * sharpness);
      sum.weight += weight;
      if constexpr (kWithSlopes) {
        sum.offset.x += weight * offsets[j].x;
        sum.offset.y += weight * offsets[j].y;
        sum.offset.z += weight * offsets[j].z;
      }
    }
  }

  template <bool kWithSlopes>
  static __device__ __forceinline__ void sweep(const Softmin<float>& task, int64_t first_row,
                                               Shared& shared) {
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    float3 rows[kLaneRows];
    Sum sums[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      rows[r] = load(task, task.rows, min(first_row + r * kWarp + lane, task.row_count - 1));
      sums[r] = {-INFINITY, 0, {0, 0, 0}};
    }

    for (int64_t first = 0; first < task.column_count; first += kStaged) {
      const int count = min(task.column_count - first, int64_t{kStaged});
      __syncthreads();
#pragma unroll
      for (int j = threadIdx.x; j < kStaged; j += kSweepThreads) {
        const int64_t column = first + min(j, count - 1);
        const float3 point = load(task, task.columns, column);
        const float potential = task.column_potential(column);
        shared.columns[j] = {point.x, point.y, point.z, j < count ? potential : -INFINITY};
      }
      __syncthreads();
      for (int j = warp * kGroup; j < count; j += kSweepWarps * kGroup) {
        float4 columns[kGroup];
#pragma unroll
        for (int i = 0; i < kGroup; ++i) columns[i] = shared.columns[j + i];
#pragma unroll
        for (int r = 0; r < kLaneRows; ++r) {
          add_group<kWithSlopes>(sums[r], rows[r], columns, task.sharpness);
        }
      }
    }

    __syncthreads();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if constexpr (!kWithSlopes) sums[r].offset = {0, 0, 0};  // lets the compiler drop them above
      shared.sums[warp][r * kWarp + lane] = sums[r];
    }
    __syncthreads();
    const int64_t row = first_row + threadIdx.x;
    if (threadIdx.x < kRows && row < task.row_count) merge<kWithSlopes>(task, row, shared);
  }

  template <bool kWithSlopes>
  static __device__ __forceinline__ void merge(const Softmin<float>& task, int64_t row,
                                               const Shared& shared) {
    Sum total = {-INFINITY, 0, {0, 0, 0}};
    for (const auto& sums : shared.sums) total.peak = fmaxf(total.peak, sums[threadIdx.x].peak);
    for (const auto& sums : shared.sums) {
      Sum part = sums[threadIdx.x];
      rescale(part, total.peak, task.sharpness);
      total.weight += part.weight;
      total.offset = {total.offset.x + part.offset.x, total.offset.y + part.offset.y,
                      total.offset.z + part.offset.z};
    }
    task.store(row, total.peak, total.weight);
    if constexpr (kWithSlopes) {
      float* slope = task.slopes + row * task.dimensions;
      slope[0] = total.offset.x / total.weight;
      if (task.dimensions > 1) slope[1] = total.offset.y / total.weight;
      if (task.dimensions > 2) slope[2] = total.offset.z / total.weight;
    }
  }
};

// Any D, in either precision: a warp to a row, and a lane to a column.
template <typename T>
struct WarpSweep {
  using Value = T;
  static constexpr int kRows = kSweepWarps;

  static __device__ void run(const Softmin<T>& task, int64_t first_row) {
    const int lane = threadIdx.x % kWarp;
    const int64_t row = first_row + threadIdx.x / kWarp;
    if (row >= task.row_count) return;
    T lane_peak = -INFINITY, weight = 0;
    for (int64_t column = lane; column < task.column_count; column += kWarp) {
      const T next = score(task, row, column);
      const T ratio = weight_of(-fabs(next - lane_peak) * task.sharpness);
      weight = next > lane_peak ? weight * ratio + 1 : weight + ratio;
      lane_peak = fmax(lane_peak, next);
    }
    T peak = lane_peak;
    for (int step = kWarp / 2; step > 0; step /= 2) {
      peak = fmax(peak, __shfl_xor_sync(kAllLanes, peak, step));
    }
    weight = warp_sum(weight * weight_of((lane_peak - peak) * task.sharpness));
    if (lane == 0) task.store(row, peak, weight);
    if (task.slopes) store_slope(task, row, peak, weight);
  }

 private:
  static __device__ T offset(const Softmin<T>& task, int64_t row, int64_t column, int64_t axis) {
    return fma(task.columns[column * task.dimensions + axis], -task.inverse_unit,
               task.rows[row * task.dimensions + axis] * task.inverse_unit);
  }

  // Explicit fused steps, so that a second evaluation can't exceed the peak by a rounding.
  static __device__ T score(const Softmin<T>& task, int64_t row, int64_t column) {
    T sum = task.column_potential(column);
    for (int64_t axis = 0; axis < task.dimensions; ++axis) {
      const T difference = offset(task, row, column, axis);
      sum = fma(-difference, difference, sum);
    }
    return sum;
  }

  // Lane l keeps the sums of axes l, l + 32 and so on.
  static __device__ void store_slope(const Softmin<T>& task, int64_t row, T peak, T weight) {
    const int lane = threadIdx.x % kWarp;
    T* slope = task.slopes + row * task.dimensions;
    for (int64_t first = 0; first < task.column_count; first += kWarp) {
      const int64_t column = min(first + lane, task.column_count - 1);
      const T share = first + lane == column
                          ? weight_of((score(task, row, column) - peak) * task.sharpness) / weight
                          : 0;
      for (int64_t axis = 0; axis < task.dimensions; ++axis) {
        const T sum = warp_sum(share * offset(task, row, column, axis));
        if (lane == axis % kWarp) slope[axis] = first ? slope[axis] + sum : sum;
      }
    }
  }
};

}  // namespace layerzoo
