// A block takes four channels of one cloud and a span of its queries, a thread to a query. Channels
// that are read more than once, and fit, are staged in shared memory with a point's side by side.
#include "channel_sum/channel_sum.h"
#include "common/cuda.cuh"

namespace layerzoo {
namespace {

constexpr int kRows = 4, kThreads = 512;
constexpr int kStagedBytes = 100 * 1024;  // two blocks to a multiprocessor on Hopper

template <typename T, bool kStaged>
__global__ void __launch_bounds__(kThreads)
    sum_groups(const ChannelSum op, unsigned groups, unsigned spans, int64_t span) {
  const int64_t cloud = blockIdx.x / spans / groups;
  const int64_t channel = int64_t{blockIdx.x / spans % groups} * kRows;
  const int rows = min(int64_t{kRows}, op.channels - channel);
  const T* features =
      static_cast<const T*>(op.features) + (cloud * op.channels + channel) * op.points;
  T* results = static_cast<T*>(op.sums) + (cloud * op.channels + channel) * op.queries;
  const auto read = [&](int64_t point) {
    Pack<T, kRows> values;
#pragma unroll
    for (int r = 0; r < kRows; ++r) values[r] = features[min(r, rows - 1) * op.points + point];
    return values;
  };

  auto* staged = dynamic_shared<Pack<T, kRows>>();
  if constexpr (kStaged) {
#pragma unroll 4
    for (int point = threadIdx.x; point < op.points; point += kThreads) staged[point] = read(point);
    __syncthreads();
  }
  const int64_t begin = blockIdx.x % spans * span, end = min(begin + span, op.queries);
  for (int64_t query = begin + threadIdx.x; query < end; query += kThreads) {
    Wide<T> sums[kRows] = {};
    op.for_each_slot<T>(cloud * op.queries + query, [&](int64_t point, Wide<T> weight) {
      const Pack<T, kRows> values = kStaged ? staged[point] : read(point);
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] += weight * static_cast<Wide<T>>(values[r]);
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < rows) results[r * op.queries + query] = static_cast<T>(sums[r]);
    }
  }
}

}  // namespace

void sum_channels(const ChannelSum& op, CudaRuntime& runtime) {
  if (op.clouds * op.channels * op.queries == 0) return;
  dispatch(op.dtype, [&]<typename T>() {
    const int64_t groups = ceil_div(op.channels, kRows);
    const int64_t staged_bytes = op.points * sizeof(Pack<T, kRows>);
    const bool stages =
        op.queries * op.k > op.points && staged_bytes <= std::min(kStagedBytes, max_shared_bytes());
    // Staging is paid per block, so queries are split only as far as it takes to fill the GPU.
    const int64_t wanted = ceil_div(4 * multiprocessors(), op.clouds * groups);
    const int64_t span = stages ? round_up(ceil_div(op.queries, wanted), kThreads) : kThreads;
    const int64_t spans = ceil_div(op.queries, span);
    launch(stages ? sum_groups<T, true> : sum_groups<T, false>,
           {op.clouds * groups * spans, kThreads, size_t(stages ? staged_bytes : 0)}, runtime, op,
           unsigned(groups), unsigned(spans), span);
  });
}

}  // namespace layerzoo
