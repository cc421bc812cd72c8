// Reductions and compaction within a warp.
#pragma once

#include "common/cuda.cuh"

namespace layerzoo {

template <typename T>
__device__ __forceinline__ T warp_max(T value) {
  for (int step = kWarp / 2; step > 0; step /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ int warp_max(int value) { return __reduce_max_sync(kAllLanes, value); }
#endif

// How many of the lanes in `mask` come before this one.
__device__ __forceinline__ int lanes_before(unsigned mask) {
  return __popc(mask & ((1u << threadIdx.x % kWarp) - 1));
}

// Gives each kept item of the warp a slot in a list of size `*counter`, with one atomic.
template <int kItems>
__device__ __forceinline__ void claim_slots(const bool (&keep)[kItems], int* counter,
                                            int (&slot)[kItems]) {
  int kept = 0, first = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const unsigned mask = __ballot_sync(kAllLanes, keep[i]);
    slot[i] = kept + lanes_before(mask);
    kept += __popc(mask);
  }
  if (kept > 0 && threadIdx.x % kWarp == 0) first = atomicAdd(counter, kept);
  first = __shfl_sync(kAllLanes, first, 0);
#pragma unroll
  for (int i = 0; i < kItems; ++i) slot[i] += first;
}

}  // namespace layerzoo
