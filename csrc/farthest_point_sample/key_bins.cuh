// Bins of keys that widen geometrically below a top key, so that one histogram finds a threshold
// for distances of any scale. The first bins part keys that tie with the top, by index.
#pragma once

#include "farthest_point_sample/key.h"

namespace layerzoo {

template <typename Real>
struct KeyBins {
  static constexpr int kPerOctave = 16;
  static constexpr int kIndexBins = (31 - 3) * kPerOctave;
  static constexpr int kCount = kIndexBins + (8 * sizeof(Real) - 1 - 3) * kPerOctave;

  Key<Real> top;  // no key precedes it

  __device__ int bin_of(Key<Real> key) const {
    using Gap = std::make_unsigned_t<Bits<Real>>;
    const bool ties = key.distance == top.distance;
    const Gap gap = ties ? key.index - top.index : top.distance - 1 - key.distance;
    const int width = sizeof(Gap) == 4 ? 32 - __clz(gap) : 64 - __clzll(gap);
    const int shift = max(width - 5, 0);
    return (ties ? 0 : kIndexBins) + shift * kPerOctave + static_cast<int>(gap >> shift);
  }

  // The keys of earlier bins precede this one, and no others do. `bin` may be kCount.
  __device__ Key<Real> first_key(int bin) const {
    if (bin < kIndexBins) return {top.distance, top.index + static_cast<uint32_t>(least_gap(bin))};
    const uint64_t gap = least_gap(bin - kIndexBins);
    if (gap >= static_cast<uint64_t>(top.distance)) return {kUnavailable, 0};
    return {top.distance - 1 - static_cast<Bits<Real>>(gap), 0};
  }

 private:
  __device__ static uint64_t least_gap(int bin) {
    if (bin < kPerOctave) return bin;
    return static_cast<uint64_t>(kPerOctave + bin % kPerOctave) << (bin / kPerOctave - 1);
  }
};

}  // namespace layerzoo
