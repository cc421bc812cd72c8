// Farthest point sampling: each sample is the point farthest from all the samples before it.
//
// Distances are those of common/distance.h and ties go to the lowest index, so that every method
// gives the same indices. No index repeats, and a point that is not finite is never a sample.
#pragma once

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

// Clouds that lie end to end: cloud b owns the items [begin(b), begin(b) + size(b)).
struct Spans {
  int64_t total = 0;
  int64_t capacity = 0;  // no span is longer
  Indices offsets;       // (B + 1,), or null: span b begins at b * capacity
  Indices lengths;       // (B,), or null: each span reaches the next

  LZ_INLINE int64_t begin(int64_t cloud) const {
    return offsets ? offsets[cloud] : cloud * capacity;
  }

  // Checked, so that the span lies inside the array.
  LZ_INLINE int64_t size(int64_t cloud) const {
    if (!offsets) return Batch{0, capacity, total, {}, lengths}.length(cloud);
    const int64_t first = offsets[cloud], last = offsets[cloud + 1];
    const bool fits = 0 <= first && first <= last && last <= total && last - first <= capacity;
#ifdef __CUDA_ARCH__
    assert(fits && "offsets must rise, within the array and by at most max_length");
#else
    if (!fits) {
      throw std::invalid_argument("offsets must rise from 0 to at most " + std::to_string(total) +
                                  ", in steps of at most " + std::to_string(capacity) + ", got " +
                                  std::to_string(first) + " and " + std::to_string(last) +
                                  " for cloud " + std::to_string(cloud));
    }
#endif
    return last - first;
  }
};

// One cloud's share of the work. Indices inside a cloud fit in 32 bits.
template <typename Real>
struct CloudToSample {
  const Real* points;
  int length;
  int64_t start;  // as the caller gave it: it may be no valid point
  int64_t* index;
  int64_t count;
};

struct Sampling {
  DType dtype;         // float32 or float64
  const void* points;  // (rows.total, D)
  int64_t clouds;      // B
  int dimensions;      // D
  Spans rows;
  int64_t start;   // of every cloud, unless there are
  Indices starts;  // (B,)
  int64_t* index;  // (samples.total,): local to the cloud, and -1 once it runs out of points
  Spans samples;

  template <typename Real>
  LZ_INLINE CloudToSample<Real> cloud(int64_t b) const {
    const int length = static_cast<int>(rows.size(b));
    const int64_t count = samples.size(b);
    return {static_cast<const Real*>(points) + rows.begin(b) * dimensions, length,
            starts ? starts[b] : start, index + samples.begin(b), count};
  }
};

constexpr int64_t kLongestCloudToSample = int64_t{2'000'000'000};

void farthest_point_sample(const Sampling& sampling, CpuRuntime& runtime);
void farthest_point_sample(const Sampling& sampling, CudaRuntime& runtime);

}  // namespace layerzoo
