// Each task owns a range of one cloud's points, walks that cloud's whole table, and adds what falls
// into its range. So nothing is shared, and the order of a sum doesn't depend on the threads.
#include <algorithm>

#include "scatter/scatter.h"

namespace layerzoo {
namespace {

template <typename T>
void sum_range(const Scatter& scatter, int64_t cloud, int64_t first, int64_t last, Wide<T>* sums) {
  const int64_t channels = scatter.channels, neighbors = scatter.neighbors;
  const auto* weights = static_cast<const Wide<T>*>(scatter.weights);
  std::fill(sums + first * channels, sums + last * channels, 0);
  for (int64_t row = cloud * scatter.queries; row < (cloud + 1) * scatter.queries; ++row) {
    const T* __restrict values = static_cast<const T*>(scatter.values) + row * channels;
    const auto sums_for = [&](int64_t k) -> Wide<T>* {
      const int64_t point = checked_index(scatter.index[row * neighbors + k], scatter.points);
      return point >= first && point < last ? sums + point * channels : nullptr;
    };
    if (scatter.winners) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t k = checked_index(scatter.winners[row * channels + c], neighbors);
        if (Wide<T>* owed = k < 0 ? nullptr : sums_for(k)) owed[c] += values[c];
      }
      continue;
    }
    for (int64_t k = 0; k < neighbors; ++k) {
      Wide<T>* __restrict owed = sums_for(k);
      if (!owed) continue;
      const Wide<T> weight = weights ? weights[row * neighbors + k] : 1;
      for (int64_t c = 0; c < channels; ++c) owed[c] += weight * values[c];
    }
  }
}

template <typename T>
void run(const Scatter& scatter, CpuRuntime& runtime) {
  const int64_t channels = scatter.channels, cloud_size = scatter.points * channels;
  T* results = static_cast<T*>(scatter.sums);
  Wide<T>* sums = static_cast<Wide<T>*>(scatter.sums);
  if constexpr (sizeof(T) == 2) sums = runtime.scratch<float>(scatter.clouds * cloud_size);

  const int64_t ranges = ceil_div(runtime.threads(), scatter.clouds);
  const int64_t grain = grain_for(scatter.queries * scatter.neighbors * channels / ranges);
  runtime.parallel_for(scatter.clouds * ranges, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t cloud = task / ranges, offset = cloud * cloud_size;
      const int64_t first = scatter.points * (task % ranges) / ranges;
      const int64_t last = scatter.points * (task % ranges + 1) / ranges;
      sum_range<T>(scatter, cloud, first, last, sums + offset);
      if constexpr (sizeof(T) == 2) {
        std::copy(sums + offset + first * channels, sums + offset + last * channels,
                  results + offset + first * channels);
      }
    }
  });
}

}  // namespace

void scatter_neighbors(const Scatter& scatter, const SortedSlots&, CpuRuntime& runtime) {
  if (scatter.clouds > 0) dispatch(scatter.dtype, [&]<typename T>() { run<T>(scatter, runtime); });
}

}  // namespace layerzoo
