// neighbor_fill copies each slot's neighbour out of three channel-first feature maps:
//
//   filled[b, c, s] = map[b, c, neighbors[b, s] - 1], or 0 where neighbors[b, s] <= 0
//
// Maps are (B, C, N), each with its own C; neighbors is (B, S) with S = M * K; results are
// (B, C, S). Backward sums each slot's gradient into the neighbour that it was read from.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"
#include "common/sorted_slots.h"

namespace layerzoo {

struct Fill {
  DType dtype;
  int64_t clouds;       // B
  int64_t points;       // N
  int64_t slots;        // S
  int64_t channels[3];  // C of each map
  Indices neighbors;
  const void* inputs[3];  // forward: the maps; backward: the results' gradients
  void* outputs[3];       // forward: the results; backward: the maps' gradients

  // Kernels see the three maps as one, with their channels numbered through as rows.
  LZ_INLINE int64_t rows() const { return channels[0] + channels[1] + channels[2]; }

  // Null past the last row.
  template <typename T, typename Pointer>
  LZ_INLINE T* row_of(Pointer const (&maps)[3], int64_t cloud, int64_t row, int64_t length) const {
    for (int map = 0; map < 3; ++map) {
      if (row < channels[map]) {
        return static_cast<T*>(maps[map]) + (cloud * channels[map] + row) * length;
      }
      row -= channels[map];
    }
    return nullptr;
  }

  // 1 to N, or 0 for an empty slot.
  LZ_INLINE int64_t checked(int64_t neighbor) const {
#ifdef __CUDA_ARCH__
    assert(neighbor <= points && "neighbors is out of range");
#else
    if (neighbor > points) throw_out_of_range("neighbors (1-based)", neighbor, 0, points);
#endif
    return neighbor < 0 ? 0 : neighbor;
  }
};

void neighbor_fill(const Fill& fill, CpuRuntime& runtime);
void neighbor_fill(const Fill& fill, CudaRuntime& runtime);

// Sums run in slot order on the CPU, and on a GPU if `sorted` is given or N <= kOrderedFillPoints.
constexpr int64_t kOrderedFillPoints = 4096;
void neighbor_fill_backward(const Fill& fill, const SortedSlots& sorted, CpuRuntime& runtime);
void neighbor_fill_backward(const Fill& fill, const SortedSlots& sorted, CudaRuntime& runtime);

}  // namespace layerzoo
