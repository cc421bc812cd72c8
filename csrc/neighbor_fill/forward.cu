// The pass is bound by writing its results, so both methods turn random reads into on-chip ones
// and write 16 bytes a thread.
#include "neighbor_fill/layout.cuh"

namespace layerzoo {
namespace {

constexpr int kStagedThreads = 512;
constexpr int kStagedBytes = 100 * 1024;  // two blocks to a multiprocessor on an H100

template <typename T>
__device__ __forceinline__ Pack<T, kRows> read_point(const Fill& fill, int64_t cloud,
                                                     int64_t first_row, int64_t point) {
  Pack<T, kRows> values;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const T* row = fill.row_of<const T>(fill.inputs, cloud, first_row + r, fill.points);
    values[r] = row ? row[point] : 0;
  }
  return values;
}

// The result rows that a thread writes: it holds V slots of kRows rows, and stores them transposed.
template <typename T, int V>
struct ResultRows {
  T* rows[kRows];

  __device__ ResultRows(const Fill& fill, int64_t cloud, int64_t first_row) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = fill.row_of<T>(fill.outputs, cloud, first_row + r, fill.slots);
    }
  }

  __device__ void write(int64_t slot, const Pack<T, kRows> (&values)[V]) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Pack<T, V> pack;
#pragma unroll
      for (int v = 0; v < V; ++v) pack[v] = values[v][r];
      if (rows[r]) stream_pack(rows[r] + slot, pack);
    }
  }
};

// A block keeps kRows rows in shared memory, behind a zero for empty slots, and fills `span` slots.
template <typename T, int V>
__global__ void __launch_bounds__(kStagedThreads) fill_staged(const Fill fill, int64_t span) {
  auto* staged = dynamic_shared<Pack<T, kRows>>();
  const unsigned spans = ceil_div(fill.slots, span), groups = ceil_div(fill.rows(), kRows);
  const int64_t cloud = blockIdx.x / spans / groups;
  const int64_t first_row = int64_t{blockIdx.x / spans % groups} * kRows;
  const int64_t begin = blockIdx.x % spans * span, end = min(begin + span, fill.slots);

  if (threadIdx.x == 0) staged[0] = {};
  for (int point = threadIdx.x; point < fill.points; point += blockDim.x) {
    staged[point + 1] = read_point<T>(fill, cloud, first_row, point);
  }
  __syncthreads();

  const ResultRows<T, V> results(fill, cloud, first_row);
  for (int64_t slot = begin + threadIdx.x * V; slot < end; slot += blockDim.x * V) {
    const auto neighbors = load_neighbors<V>(fill, cloud * fill.slots + slot);
    Pack<T, kRows> values[V];
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = staged[static_cast<int>(neighbors[v])];
    results.write(slot, values);
  }
}

template <typename T>
__global__ void to_channel_last(const Fill fill, ChannelLast layout, T* copy) {
  const auto work = layout.work(fill.points);
  if (work.item >= fill.points) return;
  store_pack(copy + work.offset + work.item * work.stride,
             read_point<T>(fill, work.cloud, work.first_row, work.item));
}

// A thread fills V slots of kRows rows.
template <typename T, int V>
__global__ void fill_from_channel_last(const Fill fill, ChannelLast layout, const T* copy) {
  const auto work = layout.work(fill.slots / V);
  const int64_t slot = work.item * V;
  if (slot >= fill.slots) return;
  const auto neighbors = load_neighbors<V>(fill, work.cloud * fill.slots + slot);
  Pack<T, kRows> values[V] = {};
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (neighbors[v] > 0) {
      values[v] = load_pack<kRows>(copy + work.offset + (neighbors[v] - 1) * work.stride);
    }
  }
  ResultRows<T, V>(fill, work.cloud, work.first_row).write(slot, values);
}

template <typename T, int V>
void run(const Fill& fill, CudaRuntime& runtime) {
  const size_t staged_bytes = (fill.points + 1) * sizeof(Pack<T, kRows>);
  if (staged_bytes <= size_t(std::min(tune("STAGED", kStagedBytes), max_shared_bytes()))) {
    // Enough slots to pay for staging the rows, and no more: short blocks end evenly.
    const int64_t spans =
        ceil_div(fill.slots, std::max<int64_t>(tune("SPAN", 4) * fill.points, 2048));
    const int threads = tune("THREADS", kStagedThreads);
    const int64_t span = round_up(ceil_div(fill.slots, spans), threads * V);
    const int64_t blocks = fill.clouds * ceil_div(fill.rows(), kRows) * ceil_div(fill.slots, span);
    launch(fill_staged<T, V>, {blocks, threads, staged_bytes}, runtime, fill, span);
    return;
  }
  const ChannelLast layout(fill);
  T* copy = runtime.scratch<T>(layout.size(fill.clouds));
  launch(to_channel_last<T>, layout.grid(fill.clouds, fill.points), runtime, fill, layout, copy);
  launch(fill_from_channel_last<T, V>, layout.grid(fill.clouds, fill.slots / V), runtime, fill,
         layout, copy);
}

}  // namespace

void neighbor_fill(const Fill& fill, CudaRuntime& runtime) {
  if (fill.slots == 0) return;
  dispatch_bits(fill.dtype, [&]<typename T>() {
    moves_in_packs(fill, fill.outputs) ? run<T, kPackWidth<T>>(fill, runtime)
                                       : run<T, 1>(fill, runtime);
  });
}

}  // namespace layerzoo
