// A thread folds V channels of one neighbourhood in registers; its neighbours in the warp take the
// next channels, so that a point's features are read as one piece.
#include "common/rows.cuh"
#include "reduce/reduce.h"

namespace layerzoo {
namespace {

constexpr int kSlotsInFlight = 4;

// Calls body(k, values) for each slot that isn't empty, in order.
template <typename T, int V, typename Body>
__device__ __forceinline__ void for_neighbors(const Neighborhoods& table, const RowPack& at,
                                              const Body& body) {
  const T* features = static_cast<const T*>(table.features) +
                      at.cloud * table.points * table.channels + at.pack * V;
  const int neighbors = table.neighbors;
  for (int first = 0; first < neighbors; first += kSlotsInFlight) {
    int64_t points[kSlotsInFlight];
    Pack<T, V> values[kSlotsInFlight];
    uint64_t highest = 0;  // unsigned and plus one, so that a single test covers both ends
#pragma unroll
    for (int j = 0; j < kSlotsInFlight; ++j) {
      points[j] = first + j < neighbors ? table.index[at.row * neighbors + first + j] : -1;
      highest = max(highest, static_cast<uint64_t>(points[j]) + 1);
    }
    assert(highest <= table.points && "index is out of range");
#pragma unroll
    for (int j = 0; j < kSlotsInFlight; ++j) {
      if (points[j] >= 0) values[j] = load_pack<V>(features + points[j] * table.channels);
    }
#pragma unroll
    for (int j = 0; j < kSlotsInFlight; ++j) {
      if (points[j] >= 0) body(first + j, convert<Wide<T>>(values[j]));
    }
  }
}

template <typename T, int V>
__global__ void fold(const Neighborhoods table, const Sum sum) {
  const int64_t i = global_thread(), packs = table.channels / V;
  if (i >= table.clouds * table.queries * packs) return;
  const RowPack at = row_pack(i, table.queries, packs);
  const auto* weights = static_cast<const Wide<T>*>(sum.weights);
  Pack<Wide<T>, V> totals = {};
  int count = 0;
  for_neighbors<T, V>(table, at, [&](int k, const Pack<Wide<T>, V>& values) {
    const Wide<T> weight = weights ? weights[at.row * table.neighbors + k] : 1;
#pragma unroll
    for (int v = 0; v < V; ++v) totals[v] += weight * values[v];
    ++count;
  });
  if (sum.is_mean && count > 0) {
#pragma unroll
    for (int v = 0; v < V; ++v) totals[v] /= count;
  }
  store_pack(static_cast<T*>(sum.reduced) + i * V, convert<T>(totals));
}

template <typename T, int V>
__global__ void fold(const Neighborhoods table, const Extreme extreme) {
  const int64_t i = global_thread(), packs = table.channels / V;
  if (i >= table.clouds * table.queries * packs) return;
  const Wide<T> sign = extreme.is_min ? -1 : 1;
  Pack<Wide<T>, V> best;
  Pack<int32_t, V> winners;
  bool is_first = true;
  const RowPack at = row_pack(i, table.queries, packs);
  for_neighbors<T, V>(table, at, [&](int k, const Pack<Wide<T>, V>& values) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (is_first || beats(sign * values[v], best[v])) {
        best[v] = sign * values[v];
        winners[v] = k;
      }
    }
    is_first = false;
  });
#pragma unroll
  for (int v = 0; v < V; ++v) {
    best[v] = is_first ? 0 : sign * best[v];
    winners[v] = is_first ? -1 : winners[v];
  }
  store_pack(static_cast<T*>(extreme.reduced) + i * V, convert<T>(best));
  store_pack(extreme.winners + i * V, winners);
}

constexpr int kLanesPerDot = 8;

template <typename T>
__global__ void dot_slots(const Neighborhoods table, const Dot dot) {
  const int64_t slot = global_thread() / kLanesPerDot;
  const bool exists = slot < table.clouds * table.queries * table.neighbors;
  const int64_t point = exists ? checked_index(table.index[slot], table.points) : -1;
  Wide<T> total = 0;
  if (point >= 0) {
    const RowPack at = row_pack(slot, table.queries, table.neighbors);
    const T* row = static_cast<const T*>(dot.rows) + at.row * table.channels;
    const T* features =
        static_cast<const T*>(table.features) + (at.cloud * table.points + point) * table.channels;
    for (int64_t c = threadIdx.x % kLanesPerDot; c < table.channels; c += kLanesPerDot) {
      total += static_cast<Wide<T>>(row[c]) * static_cast<Wide<T>>(features[c]);
    }
  }
  total = warp_sum(total, kLanesPerDot);
  if (exists && threadIdx.x % kLanesPerDot == 0) static_cast<Wide<T>*>(dot.dots)[slot] = total;
}

template <typename Reduction>
void run(const Neighborhoods& table, const Reduction& reduction, CudaRuntime& runtime) {
  dispatch(table.dtype, [&]<typename T>() {
    const bool in_packs = splits_into_packs(table.channels, kPackWidth<T>, {table.features});
    void (*kernel)(Neighborhoods, Reduction) = fold<T, 1>;
    if (in_packs) kernel = fold<T, kPackWidth<T>>;
    const int64_t packs = table.channels / (in_packs ? kPackWidth<T> : 1);
    launch(kernel, thread_per_item(table.clouds * table.queries * packs), runtime, table,
           reduction);
  });
}

}  // namespace

void reduce_neighbors(const Neighborhoods& table, const Sum& sum, CudaRuntime& runtime) {
  run(table, sum, runtime);
}

void reduce_neighbors(const Neighborhoods& table, const Extreme& extreme, CudaRuntime& runtime) {
  run(table, extreme, runtime);
}

void dot_neighbors(const Neighborhoods& table, const Dot& dot, CudaRuntime& runtime) {
  const int64_t lanes = table.clouds * table.queries * table.neighbors * kLanesPerDot;
  dispatch(table.dtype, [&]<typename T>() {
    launch(dot_slots<T>, thread_per_item(lanes), runtime, table, dot);
  });
}

}  // namespace layerzoo
