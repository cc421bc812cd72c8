// Small float32 clouds of up to three dimensions: a block per cloud, one sample per step.
//
// Each thread keeps consecutive points and their distances in registers. A step is bound by
// latency, so the block is small and meets at a single barrier.
#pragma once

#include "common/distance.h"
#include "farthest_point_sample/farthest_point_sample.h"
#include "farthest_point_sample/key.h"
#include "farthest_point_sample/warp.cuh"

namespace layerzoo::in_registers {

constexpr int kMaxLength = 4096;

constexpr int16_t kUntaken = -1, kInvalid = -2;

template <int kWarps, int kPoints>
struct Shared {
  static constexpr int kRows = kWarps * kWarp * kPoints;
  Pack<Key<float>, kWarps> offers[2];
  float axes[3][kRows];
  int16_t turn[kRows];  // the step at which a point was taken
};

// The shuffle keeps the address in a register: the compiler would otherwise derive it again,
// slowly, at each step.
template <typename T>
__device__ __forceinline__ T& pinned_shared() {
  const unsigned address = __cvta_generic_to_shared(dynamic_shared<T>());
  return *static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, address, 0)));
}

// Of keys in the order of their indices.
template <int kCount, int kFirst = 0, int kSpan = kCount>
__device__ __forceinline__ Key<float> first_of(const Key<float> (&keys)[kCount]) {
  if constexpr (kSpan == 1) {
    return keys[kFirst];
  } else {
    const Key<float> low = first_of<kCount, kFirst, kSpan / 2>(keys);
    const Key<float> high = first_of<kCount, kFirst + kSpan / 2, kSpan / 2>(keys);
    return {max(low.distance, high.distance),
            high.distance > low.distance ? high.index : low.index};
  }
}

// The block's farthest point, in every thread. Consecutive calls must not share `offers`.
template <int kPoints, int kWarps>
__device__ __forceinline__ Key<float> farthest(const int (&distance)[kPoints],
                                               Pack<Key<float>, kWarps>& offers) {
  Key<float> own[kPoints];
#pragma unroll
  for (int i = 0; i < kPoints; ++i) own[i] = {distance[i], threadIdx.x * kPoints + i};
  const Key<float> best = first_of(own);
  const unsigned tied = __ballot_sync(kAllLanes, best.distance == warp_max(best.distance));
  const bool wins = tied << (kWarp - 1 - threadIdx.x % kWarp) == 1u << (kWarp - 1);  // lowest tied
  if (wins) offers[threadIdx.x / kWarp] = best;
  __syncthreads();
  const Pack<Key<float>, kWarps> all = offers;  // in wide loads
  return first_of(all.values);
}

template <int kWarps, int kPoints>
__device__ __forceinline__ void sample_cloud(const CloudToSample<float>& cloud, int dimensions) {
  auto& shared = pinned_shared<Shared<kWarps, kPoints>>();
  float point[kPoints][3];
  int distance[kPoints];
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    const int row = threadIdx.x * kPoints + i;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const bool exists = row < cloud.length && axis < dimensions;
      point[i][axis] = exists ? __ldg(cloud.points + row * dimensions + axis) : 0;
      shared.axes[axis][row] = point[i][axis];
    }
    const bool valid = row < cloud.length && is_finite_point(point[i], 3);
    distance[i] = valid ? kInfiniteBits<float> : kUnavailable;
    shared.turn[row] = valid ? kUntaken : kInvalid;
  }
  Key<float> next = farthest(distance, shared.offers[1]);
  if (has_valid_start(cloud, dimensions)) next.index = cloud.start;

  // A sample's distance falls to 0 like that of its duplicates, which spares the loop a test.
  const int steps = min(cloud.count, int64_t{cloud.length});
  int step = 0;
  for (; step < steps && next.distance > 0; ++step) {
    const float x = shared.axes[0][next.index], y = shared.axes[1][next.index],
                z = shared.axes[2][next.index];
    if (threadIdx.x == 0) shared.turn[next.index] = step;
#pragma unroll
    for (int i = 0; i < kPoints; ++i) {
      const float to_sample = squared_norm(point[i][0] - x, point[i][1] - y, point[i][2] - z);
      distance[i] = min(distance[i], bits_of(to_sample));
    }
    next = farthest(distance, shared.offers[step % 2]);
  }
  for (int row = threadIdx.x; row < cloud.length; row += kWarps * kWarp) {
    if (shared.turn[row] >= 0) cloud.index[shared.turn[row]] = cloud.first_index + row;
  }

  // Only duplicates are left, and they tie.
  if (threadIdx.x >= kWarp) return;
  for (int first = 0; first < cloud.length && step < steps; first += kWarp) {
    const bool keep = shared.turn[first + threadIdx.x] == kUntaken;
    const unsigned kept = __ballot_sync(kAllLanes, keep);
    const int slot = step + lanes_before(kept);
    if (keep && slot < steps) cloud.index[slot] = cloud.first_index + first + threadIdx.x;
    step += __popc(kept);
  }
  for (int64_t slot = step + threadIdx.x; slot < cloud.count; slot += kWarp) cloud.index[slot] = -1;
}

template <int kWarps, int kPoints>
__global__ __launch_bounds__(kWarps* kWarp) void sample(Sampling sampling) {
  const auto cloud = sampling.cloud<float>(blockIdx.x);
  if (cloud.length <= kMaxLength) sample_cloud<kWarps, kPoints>(cloud, sampling.dimensions);
}

// Where only the device knows the lengths, each block picks its own size. Spare warps leave.
static __global__ __launch_bounds__(8 * kWarp) void sample_by_length(Sampling sampling) {
  const auto cloud = sampling.cloud<float>(blockIdx.x);
  if (cloud.length <= 1024) {
    if (threadIdx.x < 4 * kWarp) sample_cloud<4, 8>(cloud, sampling.dimensions);
  } else if (cloud.length <= 2048) {
    sample_cloud<8, 8>(cloud, sampling.dimensions);
  } else if (cloud.length <= kMaxLength) {
    sample_cloud<8, 16>(cloud, sampling.dimensions);
  }
}

// Leaves out the clouds that are longer than kMaxLength.
inline void run(const Sampling& sampling, CudaRuntime& runtime) {
  const auto with = [&]<int kWarps, int kPoints>() {
    launch(sample<kWarps, kPoints>,
           {sampling.batch.clouds, kWarps * kWarp, sizeof(Shared<kWarps, kPoints>)}, runtime,
           sampling);
  };
  const int64_t length = sampling.batch.capacity;
  if (length <= 256) return with.operator()<4, 2>();
  if (length <= 512) return with.operator()<4, 4>();
  if (length <= 1024) return with.operator()<4, 8>();
  if (typical_length(sampling.batch) < length) {
    const Grid grid{sampling.batch.clouds, 8 * kWarp, sizeof(Shared<8, 16>)};
    return launch(sample_by_length, grid, runtime, sampling);
  }
  if (length <= 2048) return with.operator()<8, 8>();
  with.operator()<8, 16>();
}

}  // namespace layerzoo::in_registers
