// Each row draws its rank in its bin from a counter. The counts are summed up, and each row goes to
// its place. Rows that meet at a counter draw together: a block's if bins are few, else a warp's.
#include "common/cuda.cuh"
#include "group_rows/group_rows.h"
#include "primitives/scan.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 256, kRowsPerThread = 8, kFewBins = 1024;

// The counts are scanned in spans, side by side. A spare slot ends each, and gets its total.
constexpr int kSpan = 8192, kBinsPerSpan = kSpan - 1;
static_assert(kFewBins <= kBinsPerSpan);
__device__ int64_t slot(int64_t bin) { return bin + bin / kBinsPerSpan; }

__global__ void __launch_bounds__(kThreads)
    rank_by_block(const Grouping grouping, int* counts, int* ranks) {
  __shared__ int own[kFewBins];
  const int64_t first = int64_t{blockIdx.x} * kThreads * kRowsPerThread + threadIdx.x;
  for (int bin = threadIdx.x; bin < grouping.bins(); bin += kThreads) own[bin] = 0;
  int64_t index[kRowsPerThread];
#pragma unroll
  for (int j = 0; j < kRowsPerThread; ++j) {
    index[j] = grouping.index[min(first + j * kThreads, grouping.rows - 1)];
  }
  __syncthreads();
  int in_block[kRowsPerThread];
#pragma unroll
  for (int j = 0; j < kRowsPerThread; ++j) {
    if (first + j * kThreads >= grouping.rows) break;
    in_block[j] = atomicAdd(own + checked_index(index[j], grouping.groups) + 1, 1);
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < grouping.bins(); bin += kThreads) {
    if (own[bin] > 0) own[bin] = atomicAdd(counts + bin, own[bin]);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kRowsPerThread; ++j) {
    if (first + j * kThreads >= grouping.rows) break;
    ranks[first + j * kThreads] = own[index[j] + 1] + in_block[j];
  }
}

__global__ void rank_by_warp(const Grouping grouping, int* counts, int* ranks) {
  const int64_t row = global_thread();
  const long long bin = row < grouping.rows ? grouping.bin(row) : -1;
  const unsigned peers = __match_any_sync(kAllLanes, bin), lane = threadIdx.x % kWarp;
  const int leader = __ffs(peers) - 1;
  int first = 0;
  if (lane == leader && bin >= 0) first = atomicAdd(counts + slot(bin), __popc(peers));
  first = __shfl_sync(kAllLanes, first, leader);
  if (bin >= 0) ranks[row] = first + __popc(peers & ((1u << lane) - 1));
}

__global__ void collect_totals(const int* starts, int64_t spans, int* totals) {
  if (const int64_t span = global_thread(); span < spans) {
    totals[span] = starts[span * kSpan + kBinsPerSpan];
  }
}

__global__ void place_rows(const Grouping grouping, const int* starts, const int* span_starts,
                           const int* ranks) {
  const auto start = [=](int64_t bin) {
    return span_starts[bin / kBinsPerSpan] + starts[slot(bin)];
  };
  const int64_t item = global_thread();
  if (item <= grouping.groups) grouping.offsets[item] = start(item + 1);
  if (item < grouping.rows) grouping.order[start(grouping.index[item] + 1) + ranks[item]] = item;
}

}  // namespace

void group_rows(const Grouping& grouping, CudaRuntime& runtime) {
  const int64_t bins = grouping.bins(), rows = grouping.rows;
  const int64_t spans = ceil_div(bins + 1, kBinsPerSpan);  // one more, for the last bin's end
  int* counts = runtime.scratch<int>(spans * kSpan + spans + rows);
  int *totals = counts + spans * kSpan, *ranks = totals + spans;
  clear(counts, (ranks - counts) * sizeof(int), runtime);
  if (bins <= kFewBins) {
    launch(rank_by_block, {ceil_div(rows, kThreads * kRowsPerThread), kThreads}, runtime, grouping,
           counts, ranks);
  } else {
    launch(rank_by_warp, thread_per_item(rows), runtime, grouping, counts, ranks);
  }
  scan_rows(counts, spans, kSpan, runtime);
  if (spans > 1) {
    launch(collect_totals, thread_per_item(spans), runtime, counts, spans, totals);
    scan_rows(totals, 1, spans, runtime);
  }
  launch(place_rows, thread_per_item(std::max(rows, bins)), runtime, grouping, counts, totals,
         ranks);
}

}  // namespace layerzoo
