// How the CUDA kernels of both passes divide the rows and read the table.
#pragma once

#include "common/rows.cuh"
#include "neighbor_fill/neighbor_fill.h"

namespace layerzoo {

// A thread handles a group of this many rows of one map, so one look at the table serves them all.
constexpr int kRows = 4;

LZ_INLINE int64_t count_groups(const Fill& fill) {
  return ceil_div(fill.channels[0], kRows) + ceil_div(fill.channels[1], kRows) +
         ceil_div(fill.channels[2], kRows);
}

// A group's rows in the inputs or the outputs. A map's last group may be short, and a group past
// the last is empty.
template <typename T>
struct RowGroup {
  T* first = nullptr;
  int64_t length;
  int count = 0;

  template <typename Pointer>
  __device__ RowGroup(const Fill& fill, Pointer const (&maps)[3], int64_t cloud, int64_t group,
                      int64_t length)
      : length(length) {
    int64_t row = group * kRows;
#pragma unroll
    for (int map = 0; map < 3; ++map) {
      if (row >= 0 && row < fill.channels[map]) {
        first = static_cast<T*>(maps[map]) + (cloud * fill.channels[map] + row) * length;
        count = min(int64_t{kRows}, fill.channels[map] - row);
      }
      row -= (fill.channels[map] + kRows - 1) & -kRows;
    }
  }

  __device__ T* operator[](int row) const { return first + row * length; }
};

// Clouds too large for shared memory go through a channel-last copy, (B, planes, N, lanes * kRows),
// in which a point's channels lie side by side. One plane at a time stays in the L2 cache.
class ChannelLast {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kItemsPerThread = 4;

  // An item is a point, or a pack of slots.
  ChannelLast(const Fill& fill, int64_t items)
      : lane_bits_(count_groups(fill) > 2 ? 2 : count_groups(fill) - 1),
        planes_(ceil_div(count_groups(fill), 1 << lane_bits_)),
        blocks_per_plane_(ceil_div(items << lane_bits_, kThreads * kItemsPerThread)),
        clouds_(fill.clouds),
        points_(fill.points) {}

  int64_t size() const { return clouds_ * planes_ * points_ * (kRows << lane_bits_); }
  Grid grid() const { return {clouds_ * planes_ * blocks_per_plane_, kThreads}; }

  struct Work {
    int64_t cloud, group;
    int64_t first_item;
    int item_step;
    int64_t offset;  // of this thread's rows of point 0 in the copy
    int stride;      // from one point to the next

    __device__ int64_t item(int i) const { return first_item + i * item_step; }
  };

  __device__ Work work() const {
    const unsigned plane = blockIdx.x / blocks_per_plane_, block = blockIdx.x % blocks_per_plane_;
    const int lane = threadIdx.x & ((1 << lane_bits_) - 1);
    const int step = kThreads >> lane_bits_, stride = kRows << lane_bits_;
    return {.cloud = plane / planes_,
            .group = (int64_t{plane % planes_} << lane_bits_) + lane,
            .first_item = int64_t{block} * step * kItemsPerThread + (threadIdx.x >> lane_bits_),
            .item_step = step,
            .offset = plane * points_ * stride + lane * kRows,
            .stride = stride};
  }

 private:
  int lane_bits_;  // 1, 2 or 4 threads work side by side on one item
  unsigned planes_, blocks_per_plane_;
  int64_t clouds_, points_;
};

// V entries of a cloud's table, still to be checked; empty ones from slot S on.
template <int V>
__device__ __forceinline__ Pack<int64_t, V> load_neighbors(const Fill& fill, int64_t cloud,
                                                           int64_t slot) {
  if (slot >= fill.slots) return {};
  const int64_t offset = cloud * fill.slots + slot;
  if (fill.neighbors.is_64_bit) {
    return load_pack<V>(static_cast<const int64_t*>(fill.neighbors.data) + offset);
  }
  return convert<int64_t>(load_pack<V>(static_cast<const int32_t*>(fill.neighbors.data) + offset));
}

template <int V>
__device__ __forceinline__ void check_neighbors(const Fill& fill, const Pack<int64_t, V>& entries) {
  bool fit = true;
#pragma unroll
  for (int v = 0; v < V; ++v) fit &= entries[v] <= fill.points;
  assert(fit && "neighbors is out of range");
}

// Whether the table and every row of `maps`, the (B, C, S) ones, split into 16-byte packs.
template <typename Pointer>
bool moves_in_packs(const Fill& fill, Pointer const (&maps)[3]) {
  return fill.slots * size_of(fill.dtype) % 16 == 0 && is_aligned(fill.neighbors.data, 16) &&
         std::all_of(maps, maps + 3, [](Pointer map) { return is_aligned(map, 16); });
}

}  // namespace layerzoo
