// The pass is bound by writing its results, so both methods turn random reads into on-chip ones
// and write 16 bytes a thread. Each thread asks for its next table entries a step ahead.
#include "neighbor_fill/layout.cuh"

namespace layerzoo {
namespace {

constexpr int kStagedThreads = 512;
constexpr int kStagedBytes = 100 * 1024;  // two blocks to a multiprocessor on Hopper

template <typename T>
__device__ __forceinline__ Pack<T, kRows> read_point(const RowGroup<const T>& rows, int64_t point) {
  Pack<T, kRows> values;
#pragma unroll
  for (int r = 0; r < kRows; ++r) values[r] = r < rows.count ? __ldg(rows[r] + point) : 0;
  return values;
}

// A thread holds V slots of kRows rows, and stores them transposed.
template <typename T, int V>
__device__ __forceinline__ void write_slots(const RowGroup<T>& rows, int64_t slot,
                                            const Pack<T, kRows> (&values)[V]) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Pack<T, V> pack;
#pragma unroll
    for (int v = 0; v < V; ++v) pack[v] = values[v][r];
    if (r < rows.count) stream_pack(rows[r] + slot, pack);
  }
}

// A block keeps a group in shared memory, behind a zero for empty slots, and fills `span` slots.
template <typename T, int V>
__global__ void __launch_bounds__(kStagedThreads)
    fill_staged(const Fill fill, unsigned groups, unsigned spans, int64_t span) {
  auto* staged = dynamic_shared<Pack<T, kRows>>();
  const unsigned cloud = blockIdx.x / spans / groups, group = blockIdx.x / spans % groups;
  const int64_t begin = blockIdx.x % spans * span, end = min(begin + span, fill.slots);
  int64_t slot = begin + threadIdx.x * V;
  auto next = load_neighbors<V>(fill, cloud, slot);

  const RowGroup<const T> maps(fill, fill.inputs, cloud, group, fill.points);
  if (threadIdx.x == 0) staged[0] = {};
#pragma unroll 2
  for (int point = threadIdx.x; point < fill.points; point += blockDim.x) {
    staged[point + 1] = read_point(maps, point);
  }
  __syncthreads();

  const RowGroup<T> results(fill, fill.outputs, cloud, group, fill.slots);
  for (; slot < end; slot += blockDim.x * V) {
    check_neighbors(fill, next);
    Pack<T, kRows> values[V];
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = staged[next[v] < 0 ? 0 : static_cast<int>(next[v])];
    next = load_neighbors<V>(fill, cloud, slot + blockDim.x * V);
    write_slots(results, slot, values);
  }
}

template <typename T>
__global__ void to_channel_last(const Fill fill, ChannelLast layout, T* copy) {
  const auto work = layout.work();
  const RowGroup<const T> maps(fill, fill.inputs, work.cloud, work.group, fill.points);
  Pack<T, kRows> values[layout.kItemsPerThread];
#pragma unroll
  for (int i = 0; i < layout.kItemsPerThread; ++i) {
    values[i] = read_point(maps, min(work.item(i), fill.points - 1));
  }
#pragma unroll
  for (int i = 0; i < layout.kItemsPerThread; ++i) {
    const int64_t point = work.item(i);
    if (point < fill.points) store_pack(copy + work.offset + point * work.stride, values[i]);
  }
}

template <typename T, int V>
__global__ void fill_from_channel_last(const Fill fill, ChannelLast layout, const T* copy) {
  const auto work = layout.work();
  const RowGroup<T> results(fill, fill.outputs, work.cloud, work.group, fill.slots);
  auto next = load_neighbors<V>(fill, work.cloud, work.item(0) * V);
#pragma unroll 1
  for (int i = 0; i < layout.kItemsPerThread && work.item(i) * V < fill.slots; ++i) {
    check_neighbors(fill, next);
    Pack<T, kRows> values[V] = {};
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (next[v] > 0)
        values[v] = load_pack<kRows>(copy + work.offset + (next[v] - 1) * work.stride);
    }
    next = load_neighbors<V>(fill, work.cloud, work.item(i + 1) * V);
    write_slots(results, work.item(i) * V, values);
  }
}

template <typename T, int V>
void run(const Fill& fill, CudaRuntime& runtime) {
  const size_t staged_bytes = (fill.points + 1) * sizeof(Pack<T, kRows>);
  if (staged_bytes <= size_t(std::min(kStagedBytes, max_shared_bytes()))) {
    // Staging is paid per block, so rows are split only as far as it takes to fill the GPU.
    const int64_t groups = count_groups(fill);
    const int64_t wanted = ceil_div(4 * multiprocessors(), fill.clouds * groups);
    const int64_t span =
        round_up(std::max(ceil_div(fill.slots, wanted), fill.points), kStagedThreads * V);
    const int64_t spans = ceil_div(fill.slots, span);
    launch(fill_staged<T, V>, {fill.clouds * groups * spans, kStagedThreads, staged_bytes}, runtime,
           fill, unsigned(groups), unsigned(spans), span);
    return;
  }
  const ChannelLast by_point(fill, fill.points), by_slot(fill, fill.slots / V);
  T* copy = runtime.scratch<T>(by_point.size());
  launch(to_channel_last<T>, by_point.grid(), runtime, fill, by_point, copy);
  launch(fill_from_channel_last<T, V>, by_slot.grid(), runtime, fill, by_slot, copy);
}

}  // namespace

void neighbor_fill(const Fill& fill, CudaRuntime& runtime) {
  if (fill.clouds * fill.rows() * fill.slots == 0) return;
  dispatch_bits(fill.dtype, [&]<typename T>() {
    moves_in_packs(fill, fill.outputs) ? run<T, kPackWidth<T>>(fill, runtime)
                                       : run<T, 1>(fill, runtime);
  });
}

}  // namespace layerzoo
