// The arrays of one pair's auction, and how a warp finds a bidder's best points in them.
#pragma once

#include "common/cuda.cuh"
#include "matching/auction.h"

namespace layerzoo::auction {

// Within one unit in the last place, which the proof allows for.
__device__ __forceinline__ float root(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
__device__ __forceinline__ double root(double value) { return sqrt(value); }

template <typename T>
__device__ __forceinline__ T warp_min(T value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
    const auto in_order = [](int bits) { return bits ^ ((bits >> 31) & INT32_MAX); };
    return __int_as_float(in_order(__reduce_min_sync(kAllLanes, in_order(__float_as_int(value)))));
  } else
#endif
  {
    for (int step = kWarp / 2; step > 0; step /= 2) {
      value = min(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }
}

// A point is cut into quads. The first holds three coordinates and the price, so that one load
// gives a point's value; each further one holds four coordinates. Arrays are (quads, N).
template <typename T, bool kOneQuad>
struct Market {
  using Quad = Pack<T, 4>;
  static constexpr int kPrice = 3;

  int count, quads;
  Quad *x, *y;
  T* slack;      // how far each point of y is from its owner's best
  int* owner;    // the bidder that holds each point of y, or -1
  int* waiting;  // bidders that a phase has released

  static LZ_INLINE int quads_for(int dimensions) { return kOneQuad ? 1 : dimensions / 4 + 1; }

  static LZ_INLINE int64_t bytes(int count, int dimensions) {
    const int64_t each = 2 * quads_for(dimensions) * sizeof(Quad) + sizeof(T) + 2 * sizeof(int);
    return round_up(count * each, 128);
  }

  __device__ Market(char* memory, int count, int dimensions)
      : count(count), quads(quads_for(dimensions)) {
    x = reinterpret_cast<Quad*>(memory);
    y = x + quads * count;
    slack = reinterpret_cast<T*>(y + quads * count);
    owner = reinterpret_cast<int*>(slack + count);
    waiting = owner + count;
  }

  __device__ void store(Quad* cloud, int i, const T* point, int dimensions) const {
    for (int quad = 0; quad < quads; ++quad) {
      Quad values;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int axis = quad == 0 ? k : 4 * quad + k - 1;
        values[k] = axis < dimensions && (quad > 0 || k != kPrice) ? point[axis] : T{0};
      }
      cloud[quad * count + i] = values;
    }
  }

  // Between a[i] and b[j], whose first quads the caller has loaded.
  __device__ __forceinline__ T distance(const Quad* a, int i, const Quad& from, const Quad* b,
                                        int j, const Quad& to) const {
    const T dx = from[0] - to[0], dy = from[1] - to[1], dz = from[2] - to[2];
    T sum = dx * dx + dy * dy + dz * dz;
    if constexpr (!kOneQuad) {
#pragma unroll 1
      for (int quad = 1; quad < quads; ++quad) {
        const Quad p = a[quad * count + i], q = b[quad * count + j];
#pragma unroll
        for (int k = 0; k < 4; ++k) sum += (p[k] - q[k]) * (p[k] - q[k]);
      }
    }
    return root(sum);
  }

  __device__ T distance(const Quad* a, int i, const Quad* b, int j) const {
    return distance(a, i, a[i], b, j, b[j]);
  }

  // This thread's choice for a[i] among b[first], b[first + stride], and so on.
  __device__ __forceinline__ Choice<T> scan(const Quad* a, int i, const Quad* b, int first,
                                            int stride) const {
    const Quad from = a[i];
    auto choice = Choice<T>::none();
#pragma unroll 4
    for (int j = first; j < count; j += stride) {
      const Quad to = b[j];
      const T value = distance(a, i, from, b, j, to) + to[kPrice];
      choice.second = min(choice.second, max(choice.best, value));
      choice.point = value < choice.best ? j : choice.point;
      choice.best = min(choice.best, value);
    }
    return choice;
  }
};

// Returns the lane with the best choice, and gives every lane the warp's second best value. A tie
// goes to the first lane from `favourite` on, so that bidders for equal points spread over them.
template <typename T>
__device__ __forceinline__ int choose_in_warp(Choice<T>& mine, int favourite = 0) {
  const unsigned tied = __ballot_sync(kAllLanes, mine.best == warp_min(mine.best));
  const int winner = (__ffs(__funnelshift_r(tied, tied, favourite)) - 1 + favourite) & (kWarp - 1);
  mine.second = warp_min(threadIdx.x % kWarp == winner ? mine.second : mine.best);
  return winner;
}

}  // namespace layerzoo::auction
