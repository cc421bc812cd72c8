// A thread takes V channels of one row: of the values, which it adds with atomics, or in
// deterministic mode of the sums, for which it walks its point's list in the sorted table.
#include "common/rows.cuh"
#include "common/sorted_slots.cuh"
#include "scatter/scatter.h"

namespace layerzoo {
namespace {

template <typename T, int V>
__device__ __forceinline__ Pack<Wide<T>, V> weighted(const Scatter& scatter, int64_t slot,
                                                     const Pack<T, V>& values) {
  const Wide<T> weight = scatter.weights ? static_cast<const Wide<T>*>(scatter.weights)[slot] : 1;
  Pack<Wide<T>, V> terms = convert<Wide<T>>(values);
#pragma unroll
  for (int v = 0; v < V; ++v) terms[v] *= weight;
  return terms;
}

template <typename T, int V>
__global__ void add_atomically(const Scatter scatter, Wide<T>* sums) {
  const int64_t i = global_thread(), packs = scatter.channels / V;
  if (i >= scatter.clouds * scatter.queries * packs) return;
  const RowPack at = row_pack(i, scatter.queries, packs);
  const int64_t first_slot = at.row * scatter.neighbors;
  const auto values = load_pack<V>(static_cast<const T*>(scatter.values) + i * V);
  sums += at.cloud * scatter.points * scatter.channels + at.pack * V;
  if (scatter.winners) {
    const auto winners = load_pack<V>(scatter.winners + i * V);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (checked_index(winners[v], scatter.neighbors) < 0) continue;
      const int64_t point = checked_index(scatter.index[first_slot + winners[v]], scatter.points);
      if (point >= 0)
        atomicAdd(sums + point * scatter.channels + v, static_cast<Wide<T>>(values[v]));
    }
    return;
  }
  for (int64_t slot = first_slot; slot < first_slot + scatter.neighbors; ++slot) {
    const int64_t point = checked_index(scatter.index[slot], scatter.points);
    if (point >= 0)
      atomic_add_pack(sums + point * scatter.channels, weighted(scatter, slot, values));
  }
}

template <typename T, int V>
__global__ void narrow(const float* sums, int64_t packs, T* results) {
  const int64_t i = global_thread();
  if (i < packs) store_pack(results + i * V, convert<T>(load_pack<V>(sums + i * V)));
}

template <typename T, int V>
__global__ void add_in_order(const Scatter scatter, const int64_t* slots, const int64_t* starts) {
  const int64_t i = global_thread(), packs = scatter.channels / V;
  if (i >= scatter.clouds * scatter.points * packs) return;
  const RowPack at = row_pack(i, scatter.points, packs);
  const int64_t* bounds = starts + at.row + at.cloud;
  Pack<Wide<T>, V> sums = {};
  for (int64_t j = bounds[0]; j < bounds[1]; ++j) {
    const int64_t slot = at.cloud * scatter.queries * scatter.neighbors + slots[j];
    const RowPack source = row_pack(slot, scatter.queries, scatter.neighbors);
    const int64_t offset = source.row * scatter.channels + at.pack * V;
    const auto terms =
        weighted(scatter, slot, load_pack<V>(static_cast<const T*>(scatter.values) + offset));
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!scatter.winners || scatter.winners[offset + v] == source.pack) sums[v] += terms[v];
    }
  }
  store_pack(static_cast<T*>(scatter.sums) + i * V, convert<T>(sums));
}

template <typename T, int V>
void run(const Scatter& scatter, const SortedSlots& sorted, CudaRuntime& runtime) {
  const int64_t size = scatter.clouds * scatter.points * scatter.channels;
  if (sorted) {
    const int64_t slots = scatter.queries * scatter.neighbors;
    launch(add_in_order<T, V>, thread_per_item(size / V), runtime, scatter, sorted.slots,
           list_starts(sorted, scatter.clouds, slots, scatter.points, 0, runtime));
    return;
  }
  auto* sums =
      sizeof(T) == 2 ? runtime.scratch<Wide<T>>(size) : static_cast<Wide<T>*>(scatter.sums);
  clear(sums, size * sizeof(Wide<T>), runtime);
  const int64_t items = scatter.clouds * scatter.queries * scatter.channels / V;
  launch(add_atomically<T, V>, thread_per_item(items), runtime, scatter, sums);
  if constexpr (sizeof(T) == 2) {
    launch(narrow<T, V>, thread_per_item(size / V), runtime, sums, size / V,
           static_cast<T*>(scatter.sums));
  }
}

}  // namespace

void scatter_neighbors(const Scatter& scatter, const SortedSlots& sorted, CudaRuntime& runtime) {
  dispatch(scatter.dtype, [&]<typename T>() {
    splits_into_packs(scatter.channels, 4, {scatter.values, scatter.winners})
        ? run<T, 4>(scatter, sorted, runtime)
        : run<T, 1>(scatter, sorted, runtime);
  });
}

}  // namespace layerzoo
