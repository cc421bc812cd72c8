// Bitonic networks over values in registers. Both sort ascending by operator<.
#pragma once

#include <bit>

#include "common/cuda.cuh"

namespace layerzoo {

// The warp's place in its block. The shuffle tells the compiler that branches on it don't diverge.
__device__ __forceinline__ int uniform_warp() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
}

// A candidate for a query's list. The default is an empty slot, which sorts last.
template <typename Real>
struct Neighbor {
  Real distance = INFINITY;
  // As wide as the distance: a struct with padding would be copied through local memory.
  std::conditional_t<sizeof(Real) == 4, int32_t, int64_t> index = -1;

  __device__ bool operator<(Neighbor other) const {
    return (distance < other.distance) |
           ((distance == other.distance) & (unsigned(index) < unsigned(other.index)));
  }
  __device__ Neighbor from_lane(int lane) const {
    return {__shfl_sync(kAllLanes, distance, lane), __shfl_sync(kAllLanes, index, lane)};
  }

  // The lower of the two lanes that differ by `mask` keeps the nearer neighbour.
  __device__ void exchange(int mask, int highest_bit) {
    const Neighbor other{__shfl_xor_sync(kAllLanes, distance, mask),
                         __shfl_xor_sync(kAllLanes, index, mask)};
    if ((other < *this) == ((threadIdx.x & highest_bit) == 0)) *this = other;
  }

  // Sorts each group of `width` lanes, which must rise and then fall, or fall and then rise.
  __device__ void sort_bitonic(int width) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      if (step < width) exchange(step, step);
    }
  }

  __device__ void sort_warp() {
#pragma unroll
    for (int width = 2; width <= kWarp; width *= 2) {
      exchange(width - 1, width / 2);
      sort_bitonic(width / 2);
    }
  }
};

// Sorts kCount * kLanes values, of which each of kLanes adjacent lanes holds kCount in a row.
template <int kLanes, int kCount>
__device__ __forceinline__ void sort_values(float (&values)[kCount]) {
  const auto exchange = [&](int mask, int highest_bit) {
    float others[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = values[i ^ mask % kCount];
      if (mask >= kCount) others[i] = __shfl_xor_sync(kAllLanes, others[i], mask / kCount);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_upper = mask >= kCount ? threadIdx.x & highest_bit / kCount : i & highest_bit;
      values[i] = is_upper ? fmaxf(values[i], others[i]) : fminf(values[i], others[i]);
    }
  };
  constexpr int kLevels = std::bit_width(unsigned{kCount * kLanes}) - 1;
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    exchange((2 << level) - 1, 1 << level);
#pragma unroll
    for (int bit = kLevels - 1; bit >= 0; --bit) {
      if (bit < level) exchange(1 << bit, 1 << bit);
    }
  }
}

}  // namespace layerzoo
