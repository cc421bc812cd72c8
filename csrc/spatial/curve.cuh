// A point's place along a Hilbert curve through its cloud. Only speed depends on it.
//
// A grid over the bounding box would put a whole cloud into one cell as soon as one point lay far
// away. So each axis is anchored at knots, sampled from the cloud: near a knot, lengths are kept,
// and long empty stretches shrink to their logarithm.
#pragma once

#include "primitives/in_block/scan.cuh"
#include "spatial/warp_best.cuh"

namespace layerzoo::spatial {

template <typename T, int D>
struct Ruler {
  static constexpr int kSamplesPerLane = 32;
  static constexpr float kGapsPerUnit = 64;  // which makes a unit about as long as the cloud
  static constexpr float kMargin = 0.25f;    // for points beyond the sample

  T knots[D][kWarp];
  float places[D][kWarp];  // of the knots, from kMargin up
  T per_unit;
  float span;

  // By one warp. The outer knots are the extremes of a larger sample.
  __device__ void fit(const T* cloud, int length, int dimensions) {
    using P = Point<T, D>;
    const int lane = lane_id();
    P knot = P::at(kInfinity<T>), low = knot, high = P::at(-kInfinity<T>);
#pragma unroll 8
    for (int i = 0; i < (length > 0 ? kSamplesPerLane : 0); ++i) {
      // Steps of the golden ratio fall in with no period of a scanner.
      const uint32_t fraction = (i * kWarp + lane) * 0x9e3779b9u;
      const P sample = P::read(cloud, __umulhi(fraction, length), dimensions);
      if (!sample.is_finite()) continue;
      knot = sample;
      for (int axis = 0; axis < D; ++axis) {
        low.x[axis] = fmin(low.x[axis], sample.x[axis]);
        high.x[axis] = fmax(high.x[axis], sample.x[axis]);
      }
    }

    T gaps[D];
    float log_sum = 0, gap_count = 0;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const T least = warp_reduce(low.x[axis], [](T a, T b) { return fmin(a, b); });
      const T most = warp_reduce(high.x[axis], [](T a, T b) { return fmax(a, b); });
      const T x = warp_sort(lane == 0 ? least : lane == 1 ? most : fmin(knot.x[axis], most));
      knots[axis][lane] = x;
      gaps[axis] = x - __shfl_up_sync(kAllLanes, x, 1);
      if (gaps[axis] > 0) {
        log_sum += ilogb(gaps[axis]);
        gap_count += 1;
      }
    }
    const int typical_gap = rintf(warp_sum(log_sum) / fmaxf(warp_sum(gap_count), 1));
    const T scale = ldexp(T{1 / kGapsPerUnit}, -typical_gap);

    float longest = 0;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      const float place =
          inclusive_warp_scan<float>(lane == 0 ? kMargin : 2 * shrink(gaps[axis] / 2, scale));
      places[axis][lane] = place;
      longest = fmaxf(longest, place);
    }
    if (lane == kWarp - 1) {
      per_unit = scale;
      span = longest + kMargin;
    }
  }

  // From 0 to 1, measured from the nearest knot.
  __device__ float place_of(T x, int axis) const {
    const T* knot = knots[axis];
    int i = 0;
    for (int step = kWarp / 2; step > 0; step /= 2) i += knot[i + step] <= x ? step : 0;
    if (i < kWarp - 1 && knot[i + 1] - x < x - knot[i]) ++i;
    const float offset = shrink(fabs(x - knot[i]), per_unit);
    return __saturatef((places[axis][i] + (x < knot[i] ? -offset : offset)) / span);
  }

  static __device__ float shrink(T length, T per_unit) {
    return log1pf(static_cast<float>(length * per_unit));
  }
};

// For a cell of a grid with 2^bits cells a side (J. Skilling, "Programming the Hilbert curve").
template <int D>
__device__ uint64_t hilbert_code(uint32_t (&cell)[D], int dimensions, int bits) {
  uint64_t gray = 0;
  for (int bit = bits - 1; bit >= 0; --bit) {
    const uint32_t below = (1u << bit) - 1;
#pragma unroll
    for (int axis = 0; axis < D; ++axis) {
      if (axis >= dimensions) break;
      const uint32_t is_upper = cell[axis] >> bit & 1;
      gray = gray << 1 | is_upper;
      // Turns the cells below to face the way in which the curve enters.
      const uint32_t swapped = is_upper ? 0 : (cell[0] ^ cell[axis]) & below;
      cell[0] ^= is_upper ? below : swapped;
      cell[axis] ^= swapped;
    }
  }
  for (int shift = 1; shift < 64; shift *= 2) gray ^= gray >> shift;
  return gray;
}

}  // namespace layerzoo::spatial
