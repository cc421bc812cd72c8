// Weighted sums over neighbours, for channel-first features:
//
//   sums[b, c, m] = Σ_k weights[b, m, k] * features[b, c, index[b, m, k]]
//
// Empty slots (-1) take no part, and without weights each counts once.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct ChannelSum {
  DType dtype;
  int64_t clouds, channels, points, queries, k;  // B, C, N, M, K
  const void* features;
  Indices index;
  const void* weights;  // of the wide type, or null
  void* sums;

  // Calls add(point, weight) for each filled slot of a query, which counts through all clouds.
  template <typename T, typename Add>
  LZ_INLINE void for_each_slot(int64_t query, const Add& add) const {
    for (int64_t slot = query * k; slot < (query + 1) * k; ++slot) {
      const Wide<T> weight = weights ? static_cast<const Wide<T>*>(weights)[slot] : 1;
      const int64_t point = checked_index(index[slot], points);
      if (point >= 0) add(point, weight);
    }
  }
};

void sum_channels(const ChannelSum& op, CpuRuntime& runtime);
void sum_channels(const ChannelSum& op, CudaRuntime& runtime);

}  // namespace layerzoo
