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

__device__ __forceinline__ float3 load_point(const float* points, int i, int dimensions) {
  const float* point = points + i * dimensions;
  return {dimensions > 0 ? __ldg(point) : 0.f, dimensions > 1 ? __ldg(point + 1) : 0.f,
          dimensions > 2 ? __ldg(point + 2) : 0.f};
}

// The block's farthest point, in every thread. Consecutive calls must not share `offers`.
template <int kPoints, int kWarps>
__device__ __forceinline__ Key<float> farthest(const int (&distance)[kPoints],
                                               Pack<Key<float>, kWarps>& offers) {
  int own = distance[0], slot = kPoints - 1;
#pragma unroll
  for (int i = 1; i < kPoints; ++i) own = max(own, distance[i]);
  const int best = warp_max(own);
#pragma unroll
  for (int i = kPoints - 2; i >= 0; --i) slot = distance[i] == own ? i : slot;
  const unsigned tied = __ballot_sync(kAllLanes, own == best);
  if (tied << (kWarp - 1 - threadIdx.x % kWarp) == 1u << (kWarp - 1)) {  // the lowest tied lane
    offers[threadIdx.x / kWarp] = {best, threadIdx.x * kPoints + slot};
  }
  __syncthreads();
  Pack<Key<float>, kWarps> keys = offers;
#pragma unroll
  for (int step = 1; step < kWarps; step *= 2) {
#pragma unroll
    for (int i = 0; i < kWarps; i += 2 * step) {
      if (keys[i + step].distance > keys[i].distance) keys[i] = keys[i + step];
    }
  }
  return keys[0];
}

template <int kWarps, int kPoints>
__global__ __launch_bounds__(kWarps* kWarp) void sample(Sampling sampling) {
  __shared__ Pack<Key<float>, kWarps> offers[2];
  __shared__ bool available[kWarps * kWarp * kPoints];
  const auto cloud = sampling.cloud<float>(blockIdx.x);
  const int dimensions = sampling.dimensions;
  if (cloud.length > kMaxLength) return;

  float3 point[kPoints];
  int distance[kPoints];
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    const int row = threadIdx.x * kPoints + i;
    point[i] = row < cloud.length ? load_point(cloud.points, row, dimensions) : float3{NAN, 0, 0};
    const bool valid = isfinite(point[i].x) && isfinite(point[i].y) && isfinite(point[i].z);
    distance[i] = valid ? kInfiniteBits<float> : kUnavailable;
    available[row] = valid;
  }
  Key<float> next = farthest(distance, offers[1]);
  if (has_valid_start(cloud, dimensions)) next.index = cloud.start;

  // A sample's distance falls to 0 like that of its duplicates, which spares the loop a test.
  const int steps = min(cloud.count, int64_t{cloud.length});
  int step = 0;
  for (; step < steps && next.distance > 0; ++step) {
    const float3 sample = load_point(cloud.points, next.index, dimensions);
    if (threadIdx.x == 0) {
      cloud.index[step] = next.index;
      available[next.index] = false;
    }
#pragma unroll
    for (int i = 0; i < kPoints; ++i) {
      const float to_sample =
          squared_norm(point[i].x - sample.x, point[i].y - sample.y, point[i].z - sample.z);
      distance[i] = min(distance[i], bits_of(to_sample));
    }
    next = farthest(distance, offers[step % 2]);
  }

  // Only duplicates are left, and they tie.
  if (threadIdx.x >= kWarp) return;
  for (int first = 0; first < cloud.length && step < steps; first += kWarp) {
    const bool keep = available[first + threadIdx.x];
    const unsigned kept = __ballot_sync(kAllLanes, keep);
    const int slot = step + lanes_before(kept);
    if (keep && slot < steps) cloud.index[slot] = first + threadIdx.x;
    step += __popc(kept);
  }
  for (int64_t slot = step + threadIdx.x; slot < cloud.count; slot += kWarp) cloud.index[slot] = -1;
}

// Leaves out the clouds that are longer than kMaxLength.
inline void run(const Sampling& sampling, CudaRuntime& runtime) {
  const auto with = [&]<int kWarps, int kPoints>() {
    launch(sample<kWarps, kPoints>, {sampling.batch.clouds, kWarps * kWarp}, runtime, sampling);
  };
  const int64_t length = sampling.batch.capacity;
  if (length <= 256) return with.operator()<4, 2>();
  if (length <= 512) return with.operator()<4, 4>();
  if (length <= 1024) return with.operator()<4, 8>();
  if (length <= 2048) return with.operator()<8, 8>();
  with.operator()<8, 16>();
}

}  // namespace layerzoo::in_registers
