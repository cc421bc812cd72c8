// Samples that were accepted out of turn, and how they get back into order.
#pragma once

#include "farthest_point_sample/farthest_point_sample.h"
#include "farthest_point_sample/key.h"
#include "farthest_point_sample/warp.cuh"

namespace layerzoo::in_rounds {

template <typename Real>
struct Accepted {
  Key<Real> key;
  Key<Real> top, bottom;  // of its round's window; both only fall from round to round
};

// How many of [0, count) hold, given that those that do come first.
template <typename Predicate>
__device__ int leading(int count, const Predicate& holds) {
  int found = 0;
  for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
    if (step <= count - found && holds(found + step - 1)) found += step;
  }
  return found;
}

// A key's place is the number of keys that precede it. Only the rounds whose windows held it
// need counting: earlier ones precede it whole. A few lanes share each key.
template <typename Real>
__device__ void write_in_order(const Accepted<Real>* samples, int accepted,
                               const CloudToSample<Real>& cloud, int64_t thread, int64_t threads) {
  constexpr int kLanes = 2;
  for (int64_t item = thread; item < round_up(int64_t{accepted} * kLanes, kWarp); item += threads) {
    const Key<Real> key = samples[min(item / kLanes, int64_t{accepted - 1})].key;
    const int begin = leading(accepted, [&](int i) { return !key.precedes(samples[i].bottom); });
    const int end = leading(accepted, [&](int i) { return !key.precedes(samples[i].top); });
    int before = 0;
#pragma unroll 8
    for (int i = begin + item % kLanes; i < end; i += kLanes) {
      before += samples[i].key.precedes(key);
    }
    const int place = begin + warp_sum(before, kLanes);
    if (item % kLanes == 0 && item / kLanes < accepted && place < cloud.count) {
      cloud.index[place] = cloud.first_index + key.index;
    }
  }
  for (int64_t place = accepted + thread; place < cloud.count; place += threads) {
    cloud.index[place] = -1;
  }
}

}  // namespace layerzoo::in_rounds
