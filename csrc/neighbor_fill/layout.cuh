// How the CUDA kernels of both passes divide the rows and read the table.
#pragma once

#include <cstdlib>

#include "common/cuda.cuh"
#include "neighbor_fill/neighbor_fill.h"

namespace layerzoo {

inline int tune(const char* name, int value) { return getenv(name) ? atoi(getenv(name)) : value; }

// A thread handles this many rows at once, so that one look at the table serves them all.
constexpr int kRows = 4;

// Clouds too large for shared memory go through a channel-last copy, (B, groups, N, lanes * kRows),
// in which a point's channels share a cache sector. One group at a time stays in the L2 cache.
struct ChannelLast {
  int lanes;  // threads side by side on one point
  int64_t groups;
  int64_t points;

  explicit ChannelLast(const Fill& fill)
      : lanes(fill.rows() > 2 * kRows ? tune("LANES", 4)
              : fill.rows() > kRows   ? 2
                                      : 1),
        groups(ceil_div(fill.rows(), lanes * kRows)),
        points(fill.points) {}

  int64_t size(int64_t clouds) const { return clouds * groups * points * lanes * kRows; }

  // `lanes` threads for each of `items` (points, or packs of slots) in each group of each cloud.
  Grid grid(int64_t clouds, int64_t items) const {
    return {clouds * groups * ceil_div(items * lanes, kThreads), kThreads};
  }

  struct Work {
    int64_t cloud, first_row, item;
    int64_t offset;  // of this thread's rows of point 0 in the copy
    int stride;      // from one point to the next
  };

  __device__ Work work(int64_t items) const {
    const unsigned blocks = ceil_div(items * lanes, kThreads), plane = blockIdx.x / blocks;
    const int lane = threadIdx.x % lanes, stride = lanes * kRows;
    return {plane / unsigned(groups), int64_t{plane % unsigned(groups)} * stride + lane * kRows,
            int64_t{blockIdx.x % blocks} * (kThreads / lanes) + threadIdx.x / lanes,
            plane * points * stride + lane * kRows, stride};
  }

  static constexpr int kThreads = 256;
};

template <int V>
__device__ __forceinline__ Pack<int64_t, V> load_neighbors(const Fill& fill, int64_t offset) {
  Pack<int64_t, V> neighbors;
  if (fill.neighbors.is_64_bit) {
    neighbors = load_pack<V>(static_cast<const int64_t*>(fill.neighbors.data) + offset);
  } else {
    const auto narrow = load_pack<V>(static_cast<const int32_t*>(fill.neighbors.data) + offset);
#pragma unroll
    for (int v = 0; v < V; ++v) neighbors[v] = narrow[v];
  }
  int64_t highest = 0;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    neighbors[v] = max(neighbors[v], int64_t{0});
    highest = max(highest, neighbors[v]);
  }
  fill.checked(highest);
  return neighbors;
}

// Whether the table and every row of `maps`, the (B, C, S) ones, split into 16-byte packs.
template <typename Pointer>
bool moves_in_packs(const Fill& fill, Pointer const (&maps)[3]) {
  return fill.slots * size_of(fill.dtype) % 16 == 0 && is_aligned(fill.neighbors.data, 16) &&
         std::all_of(maps, maps + 3, [](Pointer map) { return is_aligned(map, 16); });
}

}  // namespace layerzoo
