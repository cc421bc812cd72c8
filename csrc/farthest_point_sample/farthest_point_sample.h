// Farthest point sampling: each sample is the point farthest from all the samples before it.
//
// Distances are those of common/distance.h and ties go to the lowest index, so that every method
// gives the same indices. No index repeats, and a point that is not finite is never a sample.
#pragma once

#include "common/runtime.h"
#include "packed/layout.h"

namespace layerzoo {

// One cloud's share of the work. Indices inside a cloud fit in 32 bits.
template <typename Real>
struct CloudToSample {
  const Real* points;
  int length;
  int64_t start;  // as the caller gave it: it may be no valid point
  int64_t* index;
  int64_t count;
  int64_t first_index;  // what is added to each index that is written
};

struct Sampling {
  DType dtype;         // float32 or float64
  const void* points;  // (batch.rows, D)
  int dimensions;      // D
  Batch batch;         // its clouds lie in order and don't overlap
  int64_t start;       // of every cloud, unless there are
  Indices starts;      // (B,)
  int64_t* index;      // (samples.rows,): -1 once a cloud runs out of points
  Batch samples;       // each cloud's part of `index`
  bool as_rows;        // indices count from the batch's first row, not from the cloud's

  template <typename Real>
  LZ_INLINE CloudToSample<Real> cloud(int64_t b) const {
    const int length = static_cast<int>(batch.length(b));
    const int64_t count = samples.length(b);
    return {static_cast<const Real*>(points) + batch.start(b) * dimensions,
            length,
            starts ? starts[b] : start,
            index + samples.start(b),
            count,
            as_rows ? batch.start(b) : 0};
  }
};

constexpr int64_t kLongestCloudToSample = 2'000'000'000;

void farthest_point_sample(const Sampling& sampling, CpuRuntime& runtime);
void farthest_point_sample(const Sampling& sampling, CudaRuntime& runtime);

}  // namespace layerzoo
