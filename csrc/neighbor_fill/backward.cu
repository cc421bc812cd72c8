// Three methods, by size and by whether the sums must repeat:
//   tiled    small clouds. The table is turned around a tile of slots at a time, once for all
//            rows. Each point then sums its own slots out of shared memory, with no atomics.
//   atomic   large clouds. Vector atomics into a channel-last copy that stays in the L2 cache.
//   sorted   large clouds, deterministic. Each point walks its list in the sorted table.
#include <cuda_pipeline_primitives.h>

#include "common/sorted_slots.cuh"
#include "neighbor_fill/layout.cuh"
#include "primitives/in_block/scan.cuh"

namespace layerzoo {
namespace {

constexpr int kTileThreads = 512;
constexpr int kMostTileSlots = 4096;

template <typename T>
__device__ __forceinline__ void write_point(const RowGroup<T>& rows, int64_t point,
                                            const Pack<Wide<T>, kRows>& sums) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (r < rows.count) rows[r][point] = static_cast<T>(sums[r]);
  }
}

// A tile's record is `slots` slot numbers, ordered by point and then by slot, followed by the
// N + 1 bounds of the points' lists in them.
struct Tiles {
  int slots;        // in a tile
  int record_size;  // in uint16_t, a multiple of 16 bytes
  int64_t per_cloud;
  uint16_t* records;
};

// A block writes one tile's record, by a counting sort.
__global__ void __launch_bounds__(kTileThreads) invert_tiles(const Fill fill, const Tiles tiles) {
  constexpr int kSlots = kMostTileSlots / kTileThreads, kPoints = kOrderedFillPoints / kTileThreads;
  __shared__ int bounds[kOrderedFillPoints + 1];
  __shared__ uint16_t unordered[kMostTileSlots];
  const int64_t cloud = blockIdx.x / tiles.per_cloud;
  const int64_t begin = blockIdx.x % tiles.per_cloud * tiles.slots;
  const int count = min(int64_t{tiles.slots}, fill.slots - begin);

  for (int i = threadIdx.x; i <= kOrderedFillPoints; i += kTileThreads) bounds[i] = 0;
  int points[kSlots], arrivals[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const int slot = threadIdx.x + i * kTileThreads;
    points[i] = slot < count ? fill.checked(fill.neighbors[cloud * fill.slots + begin + slot]) : 0;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSlots; ++i) arrivals[i] = points[i] ? atomicAdd(&bounds[points[i]], 1) : 0;
  __syncthreads();

  int* own = bounds + 1 + threadIdx.x * kPoints;
  int total = 0;
  for (int i = 0; i < kPoints; ++i) total += own[i];
  int running = scan_block(total).before;
  for (int i = 0; i < kPoints; ++i) own[i] = running += own[i];
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    if (points[i]) unordered[bounds[points[i] - 1] + arrivals[i]] = threadIdx.x + i * kTileThreads;
  }
  __syncthreads();

  // Slots arrived in any order; ranking them within their list makes the sums repeat.
  uint16_t* record = tiles.records + int64_t{blockIdx.x} * tiles.record_size;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    if (!points[i]) continue;
    const int slot = threadIdx.x + i * kTileThreads, end = bounds[points[i]];
    int place = bounds[points[i] - 1];
    for (int j = place; j < end; ++j) place += unordered[j] < slot;
    record[place] = slot;
  }
  for (int i = threadIdx.x; i <= fill.points; i += kTileThreads)
    record[tiles.slots + i] = bounds[i];
}

template <typename T>
__device__ __forceinline__ void stage(T* shared, const T* global, int count, bool in_packs) {
  if (in_packs) {
    for (int i = threadIdx.x * kPackWidth<T>; i < count; i += kTileThreads * kPackWidth<T>) {
      __pipeline_memcpy_async(shared + i, global + i, 16);
    }
  } else {
    for (int i = threadIdx.x; i < count; i += kTileThreads) shared[i] = global[i];
  }
}

constexpr int resident_blocks(int value_bytes, int points_per_thread) {
#if __CUDA_ARCH__ == 750
  constexpr int kMost = 2;  // Turing holds 1024 threads
#else
  constexpr int kMost = 3;
#endif
  return value_bytes == 8 ? 1 : points_per_thread <= 2 ? kMost : 2;
}

// A block takes a group of one cloud, tile by tile. A thread keeps P points' sums in registers.
template <typename T, int P>
__global__ void __launch_bounds__(kTileThreads, resident_blocks(sizeof(T), P))
    sum_tiles(const Fill fill, const Tiles tiles, bool in_packs) {
  T* grads = dynamic_shared<T>();
  uint16_t* record = reinterpret_cast<uint16_t*>(grads + kRows * tiles.slots);
  const uint16_t* bounds = record + tiles.slots;
  const unsigned groups = count_groups(fill), cloud = blockIdx.x / groups;
  const RowGroup<const T> rows(fill, fill.inputs, cloud, blockIdx.x % groups, fill.slots);

  Pack<Wide<T>, kRows> sums[P] = {};
  for (int tile = 0; tile < tiles.per_cloud; ++tile) {
    const int64_t begin = int64_t{tile} * tiles.slots;
    const int count = min(int64_t{tiles.slots}, fill.slots - begin);
    __syncthreads();
#pragma unroll 1
    for (int r = 0; r < rows.count; ++r) {  // the sums of missing rows are never written
      stage(grads + r * tiles.slots, rows[r] + begin, count, in_packs);
    }
    stage(record, tiles.records + (cloud * tiles.per_cloud + tile) * tiles.record_size,
          tiles.record_size, true);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();

#pragma unroll
    for (int p = 0; p < P; ++p) {
      const int point = threadIdx.x + p * kTileThreads;
      if (point >= fill.points) break;
      const int end = bounds[point + 1];
#pragma unroll 1
      for (int j = bounds[point]; j < end; ++j) {
        const T* grad = grads + record[j];
#pragma unroll
        for (int r = 0; r < kRows; ++r) sums[p][r] += static_cast<Wide<T>>(grad[r * tiles.slots]);
      }
    }
  }
  const RowGroup<T> results(fill, fill.outputs, cloud, blockIdx.x % groups, fill.points);
#pragma unroll
  for (int p = 0; p < P; ++p) {
    const int point = threadIdx.x + p * kTileThreads;
    if (point < fill.points) write_point(results, point, sums[p]);
  }
}

template <typename T>
void run_tiled(const Fill& fill, CudaRuntime& runtime) {
  const int bounds_size = round_up(fill.points + 1, 8);
  const auto shared_bytes = [&](int slots) {
    return slots * kRows * sizeof(T) + (slots + bounds_size) * sizeof(uint16_t);
  };
  int slots = kMostTileSlots;
  while (shared_bytes(slots) > size_t(std::min(100 * 1024, max_shared_bytes() - 1024))) slots /= 2;
  Tiles tiles{slots, slots + bounds_size, ceil_div(fill.slots, slots)};
  tiles.records = runtime.scratch<uint16_t>(fill.clouds * tiles.per_cloud * tiles.record_size);
  launch(invert_tiles, {fill.clouds * tiles.per_cloud, kTileThreads}, runtime, fill, tiles);
  launch(fill.points <= 2 * kTileThreads ? sum_tiles<T, 2>
                                         : sum_tiles<T, kOrderedFillPoints / kTileThreads>,
         {fill.clouds * count_groups(fill), kTileThreads, shared_bytes(slots)}, runtime, fill,
         tiles, moves_in_packs(fill, fill.inputs));
}

template <typename T, int V>
__global__ void add_to_channel_last(const Fill fill, ChannelLast layout, Wide<T>* sums) {
  const auto work = layout.work();
  const RowGroup<const T> rows(fill, fill.inputs, work.cloud, work.group, fill.slots);
  if (rows.count == 0) return;
#pragma unroll 1
  for (int i = 0; i < layout.kItemsPerThread && work.item(i) * V < fill.slots; ++i) {
    const auto neighbors = load_neighbors<V>(fill, work.cloud, work.item(i) * V);
    Pack<T, V> grads[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r < rows.count) grads[r] = load_pack<V>(rows[r] + work.item(i) * V);
    }
    check_neighbors(fill, neighbors);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      Pack<Wide<T>, kRows> terms;
#pragma unroll
      for (int r = 0; r < kRows; ++r) terms[r] = static_cast<Wide<T>>(grads[r][v]);
      if (neighbors[v] > 0) {
        atomic_add_pack(sums + work.offset + (neighbors[v] - 1) * work.stride, terms);
      }
    }
  }
}

template <typename T>
__global__ void from_channel_last(const Fill fill, ChannelLast layout, const Wide<T>* sums) {
  const auto work = layout.work();
  const RowGroup<T> results(fill, fill.outputs, work.cloud, work.group, fill.points);
  Pack<Wide<T>, kRows> values[layout.kItemsPerThread];
#pragma unroll
  for (int i = 0; i < layout.kItemsPerThread; ++i) {
    const int64_t point = min(work.item(i), fill.points - 1);
    values[i] = load_pack<kRows>(sums + work.offset + point * work.stride);
  }
#pragma unroll
  for (int i = 0; i < layout.kItemsPerThread; ++i) {
    if (work.item(i) < fill.points) write_point(results, work.item(i), values[i]);
  }
}

template <typename T>
void run_atomic(const Fill& fill, CudaRuntime& runtime) {
  const bool in_packs = moves_in_packs(fill, fill.inputs);
  const ChannelLast by_point(fill, fill.points);
  const ChannelLast by_slot(fill, fill.slots / (in_packs ? kPackWidth<T> : 1));
  auto* sums = runtime.scratch<Wide<T>>(by_point.size());
  clear(sums, by_point.size() * sizeof(Wide<T>), runtime);
  launch(in_packs ? add_to_channel_last<T, kPackWidth<T>> : add_to_channel_last<T, 1>,
         by_slot.grid(), runtime, fill, by_slot, sums);
  launch(from_channel_last<T>, by_point.grid(), runtime, fill, by_point, sums);
}

// A thread per point of one row: the rows in flight are few, so their random reads hit the L2.
template <typename T>
__global__ void sum_sorted(const Fill fill, const int64_t* slots, const int64_t* starts) {
  const int64_t i = global_thread(), point = i % fill.points;
  const int64_t cloud = i / fill.points / fill.rows(), row = i / fill.points % fill.rows();
  if (cloud >= fill.clouds) return;
  const T* grad = fill.row_of<const T>(fill.inputs, cloud, row, fill.slots);
  const int64_t* bounds = starts + cloud * (fill.points + 1) + point;
  Wide<T> sum = 0;
#pragma unroll 4
  for (int64_t j = bounds[0]; j < bounds[1]; ++j) sum += static_cast<Wide<T>>(grad[slots[j]]);
  fill.row_of<T>(fill.outputs, cloud, row, fill.points)[point] = static_cast<T>(sum);
}

}  // namespace

void neighbor_fill_backward(const Fill& fill, const SortedSlots& sorted, CudaRuntime& runtime) {
  if (fill.rows() == 0) return;
  dispatch(fill.dtype, [&]<typename T>() {
    if (fill.points <= kOrderedFillPoints) {
      run_tiled<T>(fill, runtime);
    } else if (sorted) {
      launch(sum_sorted<T>, thread_per_item(fill.clouds * fill.rows() * fill.points), runtime, fill,
             sorted.slots, list_starts(sorted, fill.clouds, fill.slots, fill.points, 1, runtime));
    } else {
      run_atomic<T>(fill, runtime);
    }
  });
}

}  // namespace layerzoo
