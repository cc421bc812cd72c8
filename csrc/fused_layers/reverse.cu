// Reverses a graph by a counting sort: count each point's readers, scan, then place them.
#include "common/cuda.cuh"
#include "fused_layers/edges.h"
#include "primitives/in_block/scan.cuh"

namespace layerzoo::batch_norm {
namespace {

constexpr int kScanThreads = 1024;

__device__ uint64_t take_next(uint64_t* counter) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ull);
}

__global__ void count_readers(Edges y, Divisor per_cloud, uint64_t* counts) {
  const int64_t edge = global_thread();
  if (edge >= y.clouds * y.points * y.slots) return;
  const int64_t neighbor = checked_index(y.index[edge], y.points);
  if (neighbor >= 0) take_next(counts + per_cloud.quotient(edge) * y.points + neighbor);
}

template <typename T>
__device__ void counts_to_starts(T* counts, int64_t points) {
  T carry = 0;
  for (int64_t first = 0; first < points; first += kScanThreads) {
    const int64_t point = first + threadIdx.x;
    const auto [before, total] = scan_block(point < points ? counts[point] : T{0});
    if (point < points) counts[point] = carry + before;
    carry += total;
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kScanThreads) scan_clouds(int64_t points, uint64_t* counts) {
  counts_to_starts(counts + blockIdx.x * points, points);
}

__device__ Reader reader_of(int64_t edge, int64_t slots, Divisor per_point) {
  const int64_t point = per_point.quotient(edge);
  return {static_cast<int32_t>(point), static_cast<int32_t>(edge - point * slots)};
}

// Leaves each cursor at its list's end.
__global__ void place_readers(Edges y, Divisor per_cloud, Divisor per_point, uint64_t* cursors,
                              Reader* readers) {
  const int64_t edge = global_thread(), edges = y.points * y.slots;
  if (edge >= y.clouds * edges) return;
  const int64_t neighbor = y.index[edge], cloud = per_cloud.quotient(edge);
  if (neighbor < 0) return;
  readers[cloud * edges + take_next(cursors + cloud * y.points + neighbor)] =
      reader_of(edge - cloud * edges, y.slots, per_point);
}

// The whole sort for clouds whose counts fit in shared memory. Scattered stores are what takes the
// time, so each of a cloud's `shares` blocks counts everything, and places a range of the lists.
__global__ void __launch_bounds__(kScanThreads)
    reverse_small_clouds(Edges y, int shares, Divisor per_point, uint64_t* ends, Reader* readers) {
  constexpr int kAhead = 8;
  int* cursors = dynamic_shared<int>();
  const int points = y.points, edges = y.points * y.slots;
  const int64_t cloud = blockIdx.x / shares, first_edge = cloud * edges;
  const int share = blockIdx.x % shares;
  const int own_begin = share * points / shares, own_end = (share + 1) * points / shares;
  const auto for_edges = [&](const auto& visit) {
    for (int first = threadIdx.x; first < edges; first += kAhead * kScanThreads) {
      int64_t neighbor[kAhead];
      LZ_EACH(i, kAhead) {
        const int edge = first + i * kScanThreads;
        neighbor[i] = whole_index(y.index, first_edge + (edge < edges ? edge : first));
      }
      LZ_EACH(i, kAhead) {
        const int edge = first + i * kScanThreads;
        if (edge < edges && checked_index(neighbor[i], points) >= 0) visit(edge, neighbor[i]);
      }
    }
    __syncthreads();
  };

  for (int point = threadIdx.x; point < points; point += kScanThreads) cursors[point] = 0;
  __syncthreads();
  for_edges([&](int, int neighbor) { atomicAdd(cursors + neighbor, 1); });
  counts_to_starts(cursors, points);
  __syncthreads();
  for_edges([&](int edge, int neighbor) {
    if (neighbor < own_begin || neighbor >= own_end) return;
    readers[first_edge + atomicAdd(cursors + neighbor, 1)] = reader_of(edge, y.slots, per_point);
  });
  for (int point = own_begin + threadIdx.x; point < own_end; point += kScanThreads) {
    ends[cloud * points + point] = cursors[point];
  }
}

// Rewrites the lists in the order of a stable sort, in which a cloud's empty slots come first.
__global__ void order_readers(Edges y, Divisor per_cloud, Divisor per_point, const int64_t* order,
                              const uint64_t* ends, Reader* readers) {
  const int64_t position = global_thread(), edges = y.points * y.slots;
  if (position >= y.clouds * edges) return;
  const int64_t cloud = per_cloud.quotient(position);
  const int64_t empty = edges - ends[(cloud + 1) * y.points - 1];
  if (position - cloud * edges < empty) return;
  readers[position - empty] = reader_of(order[position], y.slots, per_point);
}

}  // namespace

ReversedGraph reverse(const Edges& y, const int64_t* order, CudaRuntime& runtime) {
  const int64_t points = y.clouds * y.points, edges = y.points * y.slots;
  uint64_t* ends = runtime.scratch<uint64_t>(points);
  Reader* readers = runtime.scratch<Reader>(y.clouds * edges);
  const Divisor per_cloud(edges), per_point(y.slots);
  const Grid per_edge = thread_per_item(y.clouds * edges);

  if (y.points <= 4096 && edges <= 65536) {
    const int shares =
        std::clamp<int64_t>(multiprocessors() / std::max<int64_t>(y.clouds, 1), 1, 8);
    launch(reverse_small_clouds, {y.clouds * shares, kScanThreads, y.points * sizeof(int)}, runtime,
           y, shares, per_point, ends, readers);
  } else {
    clear(ends, points * sizeof(uint64_t), runtime);
    launch(count_readers, per_edge, runtime, y, per_cloud, ends);
    launch(scan_clouds, {y.clouds, kScanThreads}, runtime, y.points, ends);
    launch(place_readers, per_edge, runtime, y, per_cloud, per_point, ends, readers);
  }
  if (order)
    launch(order_readers, per_edge, runtime, y, per_cloud, per_point, order, ends, readers);
  return {ends, readers};
}

}  // namespace layerzoo::batch_norm
