#pragma once

#include <cassert>

#include "common/cuda.cuh"
#include "common/sorted_slots.h"

namespace layerzoo {

// A thread per list boundary, found by bisection.
static __global__ void find_list_starts(Indices keys, int64_t clouds, int64_t slots, int64_t points,
                                        int64_t first_key, int64_t* starts) {
  const int64_t i = global_thread();
  if (i >= clouds * (points + 1)) return;
  const int64_t cloud = i / (points + 1), point = i % (points + 1);
  int64_t low = cloud * slots, high = low + slots;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (keys[middle] < first_key + point) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  assert((point < points || low == (cloud + 1) * slots) && "index is out of range");
  starts[i] = low;
}

// Returns (B, N + 1) positions in `sorted.slots`: point n's list runs from entry n to entry n + 1.
// `first_key` is the key that names point 0.
static inline const int64_t* list_starts(const SortedSlots& sorted, int64_t clouds, int64_t slots,
                                         int64_t points, int64_t first_key, CudaRuntime& runtime) {
  int64_t* starts = runtime.scratch<int64_t>(clouds * (points + 1));
  launch(find_list_starts, thread_per_item(clouds * (points + 1)), runtime, sorted.keys, clouds,
         slots, points, first_key, starts);
  return starts;
}

}  // namespace layerzoo
