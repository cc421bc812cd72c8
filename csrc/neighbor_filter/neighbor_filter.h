// NeighborConv's filter, over three maps that were filled slot by slot. For the map of axis a:
//
//   result[b, a, c, n] = mean_j map[b, c, j, n] * (taps[a, c, j] + slopes[a, c, j] * offset)
//
// where offset = offsets[b, a, j, n]. Every sum runs in a fixed order.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

struct NeighborFilter {
  DType dtype;
  int64_t clouds, channels, k, points;  // B, C, K, N
  const void* maps[3];                  // (B, C, K, N) each
  const void* offsets;                  // (B, 3, K, N), of the wide type
  const void *taps, *slopes;            // (3, C, K), of the wide type

  LZ_INLINE int64_t result_rows() const { return clouds * 3 * channels; }
  LZ_INLINE int64_t weights() const { return 3 * channels * k; }
};

// What one row of the result reads, from its first slot on.
template <typename T>
struct FilterRow {
  int axis;
  int64_t in_map;
  const T* map;
  const Wide<T>*offsets, *taps, *slopes;

  LZ_INLINE FilterRow(const NeighborFilter& op, int64_t row) : axis(row / op.channels % 3) {
    const int64_t cloud = row / op.channels / 3, channel = row % op.channels;
    in_map = (cloud * op.channels + channel) * op.k * op.points;
    map = static_cast<const T*>(op.maps[axis]) + in_map;
    offsets = static_cast<const Wide<T>*>(op.offsets) + (cloud * 3 + axis) * op.k * op.points;
    taps = static_cast<const Wide<T>*>(op.taps) + (axis * op.channels + channel) * op.k;
    slopes = static_cast<const Wide<T>*>(op.slopes) + (axis * op.channels + channel) * op.k;
  }
};

struct FilterGradient {
  const void* upstream;  // (B, 3, C, N)
  void* maps[3];
  void *taps, *slopes;
};

// The gradients of one tap and its slope, from some of the points.
template <typename W>
struct WeightSums {
  W tap = 0, slope = 0;
};

// Adds a weight's sums from all `parts`, which are (parts, 3, C, K).
template <typename W>
LZ_INLINE void add_parts(const NeighborFilter& op, const FilterGradient& grads,
                         const WeightSums<W>* sums, int64_t parts, int64_t weight) {
  double tap = 0, slope = 0;
  for (int64_t part = 0; part < parts; ++part) {
    const WeightSums<W> own = sums[part * op.weights() + weight];
    tap += own.tap, slope += own.slope;
  }
  static_cast<W*>(grads.taps)[weight] = tap;
  static_cast<W*>(grads.slopes)[weight] = slope;
}

// Points whose gradients are summed as one part.
constexpr int64_t kFilterPiece = 1024;

void filter_neighbors(const NeighborFilter& op, void* result, CpuRuntime& runtime);
void filter_neighbors(const NeighborFilter& op, void* result, CudaRuntime& runtime);
void filter_backward(const NeighborFilter& op, const FilterGradient& grads, CpuRuntime& runtime);
void filter_backward(const NeighborFilter& op, const FilterGradient& grads, CudaRuntime& runtime);

}  // namespace layerzoo
