// Prefix sums within a kernel. In a folder of their own, so that using them links no sort.
#pragma once

#include "common/cuda.cuh"

namespace layerzoo {

// The sum over this lane and those before it.
template <typename T>
__device__ __forceinline__ T inclusive_warp_scan(T value) {
  const int lane = threadIdx.x % kWarp;
  for (int step = 1; step < kWarp; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += below;
  }
  return value;
}

template <typename T>
struct BlockScan {
  T before, total;  // the sums over the threads before this one, and over all
};

// Blocks hold whole warps. Between two calls they must synchronize.
template <typename T>
__device__ BlockScan<T> scan_block(T value) {
  __shared__ T per_warp[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const T inclusive = inclusive_warp_scan(value);
  if (lane == kWarp - 1) per_warp[warp] = inclusive;
  __syncthreads();
  const T of_warp = lane < blockDim.x / kWarp ? per_warp[lane] : T{0};
  return {warp_sum(lane < warp ? of_warp : T{0}) + inclusive - value, warp_sum(of_warp)};
}

}  // namespace layerzoo
