// Selection by a whole warp: the best candidates of one query, one in each lane, kept sorted.
#pragma once

#include "common/cuda.cuh"
#include "spatial/point.h"

namespace layerzoo::spatial {

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }
__device__ __forceinline__ uint32_t lanes_before() { return (1u << lane_id()) - 1; }

// Through a shuffle, which tells the compiler that all lanes agree on it and on what follows.
__device__ __forceinline__ int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, const Combine& combine) {
  for (int step = 1; step < kWarp; step *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kAllLanes, value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return min(a, b); });
#endif
}

__device__ __forceinline__ uint64_t warp_min(uint64_t value) {
  const uint32_t high = value >> 32, least = warp_min(high);
  return uint64_t{least} << 32 | warp_min(high == least ? static_cast<uint32_t>(value) : ~0u);
}

// Ranks are never negative, so their bits order as they do, with NaN past inf.
template <typename T>
struct alignas(2 * sizeof(T)) Candidate {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  uint32_t index;
  Bits bits;

  static __device__ Candidate of(T rank, int index) {
    Candidate candidate{static_cast<uint32_t>(index)};
    memcpy(&candidate.bits, &rank, sizeof(T));
    return candidate;
  }
  static __device__ Candidate none() { return {~0u, ~Bits{0}}; }

  __device__ T rank() const {
    T rank;
    memcpy(&rank, &bits, sizeof(T));
    return rank;
  }

  __device__ bool operator<(const Candidate& other) const {
    if constexpr (sizeof(T) == 4) {
      return (uint64_t{bits} << 32 | index) < (uint64_t{other.bits} << 32 | other.index);
    } else {
      return (bits < other.bits) | ((bits == other.bits) & (index < other.index));
    }
  }
};

template <typename T>
__device__ __forceinline__ Candidate<T> warp_min(Candidate<T> candidate) {
  const auto bits = warp_min(candidate.bits);
  return {warp_min(candidate.bits == bits ? candidate.index : ~0u), bits};
}

template <typename T>
__device__ __forceinline__ Candidate<T> from_lane(Candidate<T> candidate, int lane) {
  return {__shfl_sync(kAllLanes, candidate.index, lane),
          __shfl_sync(kAllLanes, candidate.bits, lane)};
}

// Lane 0 gets its own.
template <typename T>
__device__ __forceinline__ Candidate<T> from_lane_before(Candidate<T> candidate) {
  return {__shfl_up_sync(kAllLanes, candidate.index, 1),
          __shfl_up_sync(kAllLanes, candidate.bits, 1)};
}

template <typename T>
__device__ __forceinline__ Candidate<T> either(bool condition, Candidate<T> a, Candidate<T> b) {
  return {condition ? a.index : b.index, condition ? a.bits : b.bits};
}

// One step of a sorting network: lanes `partner` apart (by xor) swap so that `step` splits them.
template <typename T>
__device__ __forceinline__ Candidate<T> exchange(Candidate<T> mine, int partner, int step) {
  const Candidate<T> other{__shfl_xor_sync(kAllLanes, mine.index, partner),
                           __shfl_xor_sync(kAllLanes, mine.bits, partner)};
  return either((other < mine) == ((lane_id() & step) == 0), other, mine);
}

template <typename T>
__device__ __forceinline__ T exchange(T mine, int partner, int step) {
  const T other = __shfl_xor_sync(kAllLanes, mine, partner);
  return (lane_id() & step) == 0 ? min(mine, other) : max(mine, other);
}

template <typename Value>
__device__ __forceinline__ Value warp_sort(Value value) {
#pragma unroll
  for (int size = 2; size <= kWarp; size *= 2) {
    value = exchange(value, size - 1, size / 2);
#pragma unroll
    for (int step = size / 4; step > 0; step /= 2) value = exchange(value, step, step);
  }
  return value;
}

// The `count` (1 to 32) lowest candidates from `floor` up to `limit`. All lanes call every method.
// With kByIndex, the candidates below `limit` all have rank 0.
template <typename T, bool kByIndex>
class WarpBest {
 public:
  __device__ WarpBest(int count, Candidate<T> floor, Candidate<T> limit)
      : mine_(limit), worst_(limit), floor_(floor), last_(count - 1) {}

  __device__ int count() const { return last_ + 1; }
  __device__ Candidate<T> mine() const { return mine_; }
  __device__ Candidate<T> worst() const { return worst_; }
  __device__ Candidate<T> floor() const { return floor_; }

  __device__ void offer(Candidate<T> candidate, bool eligible) {
    eligible &= (candidate < worst_) & !(candidate < floor_);
    uint32_t lanes = __ballot_sync(kAllLanes, eligible);
    if (lanes == 0) return;
    if (last_ == 0) {
      mine_ = worst_ = warp_min(either(eligible, candidate, worst_));
      return;
    }
    if (__popc(lanes) > kFewCandidates) {
      merge(sorted(either(eligible, candidate, worst_), eligible));
    } else {
#pragma unroll 1
      do {
        const int lane = 31 - __clz(lanes);
        insert(from_lane(candidate, lane));
        lanes ^= 1u << lane;
      } while (lanes != 0);
    }
    worst_ = from_lane(mine_, last_);
    is_empty_ = 0;
  }

 private:
  // By instruction count, a sort and a merge cost as much as this many insertions.
  static constexpr int kFewCandidates = 5;

  __device__ void insert(Candidate<T> candidate) {
    const Candidate<T> before = from_lane_before(mine_);
    const bool goes_before = (candidate < before) & (lane_id() > 0);
    mine_ = either(goes_before, before, either(candidate < mine_, candidate, mine_));
  }

  // Sorting one word, 27 bits of the key above the lane, takes a third of the instructions of
  // sorting whole keys, and is nearly always enough.
  static __device__ Candidate<T> sorted(Candidate<T> candidate, bool eligible) {
    constexpr uint32_t kLaneBits = kWarp - 1;
    const uint32_t rough =
        kByIndex ? candidate.index * kWarp : __float_as_uint(static_cast<float>(candidate.rank()));
    const uint32_t word = ((eligible ? rough : ~0u) & ~kLaneBits) | lane_id();
    candidate = from_lane(candidate, warp_sort(word) & kLaneBits);
    const bool is_misplaced = candidate < from_lane_before(candidate);
    return __any_sync(kAllLanes, is_misplaced) ? warp_sort(candidate) : candidate;
  }

  // The lesser of each pair, one list taken backwards, are the 32 lowest, rising and then falling.
  __device__ void merge(Candidate<T> sorted) {
    if (is_empty_) {
      mine_ = sorted;
      return;
    }
    const Candidate<T> reversed = from_lane(sorted, kWarp - 1 - lane_id());
    mine_ = either(reversed < mine_, reversed, mine_);
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) mine_ = exchange(mine_, step, step);
  }

  Candidate<T> mine_, worst_, floor_;
  int last_;
  int is_empty_ = 1;
};

}  // namespace layerzoo::spatial
