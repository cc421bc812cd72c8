#include <algorithm>

#include "channel_sum/channel_sum.h"

namespace layerzoo {
namespace {

constexpr int kRows = 8;  // channels that share one look at the index

template <typename T>
void sum_group(const ChannelSum& op, int64_t cloud, int64_t channel) {
  const int rows = std::min<int64_t>(kRows, op.channels - channel);
  const T* features =
      static_cast<const T*>(op.features) + (cloud * op.channels + channel) * op.points;
  T* results = static_cast<T*>(op.sums) + (cloud * op.channels + channel) * op.queries;
  for (int64_t query = 0; query < op.queries; ++query) {
    Wide<T> sums[kRows] = {};
    op.for_each_slot<T>(cloud * op.queries + query, [&](int64_t point, Wide<T> weight) {
      for (int r = 0; r < kRows; ++r) {
        sums[r] +=
            weight * static_cast<Wide<T>>(features[std::min(r, rows - 1) * op.points + point]);
      }
    });
    for (int r = 0; r < rows; ++r) results[r * op.queries + query] = static_cast<T>(sums[r]);
  }
}

}  // namespace

void sum_channels(const ChannelSum& op, CpuRuntime& runtime) {
  const int64_t groups = ceil_div(op.channels, kRows);
  dispatch(op.dtype, [&]<typename T>() {
    runtime.parallel_for(op.clouds * groups, grain_for(kRows * op.queries * op.k),
                         [&](int64_t begin, int64_t end) {
                           for (int64_t i = begin; i < end; ++i)
                             sum_group<T>(op, i / groups, i % groups * kRows);
                         });
  });
}

}  // namespace layerzoo
