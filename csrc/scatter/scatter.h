// scatter_neighbors hands each row of values to its neighbours, and sums what each point gets:
//
//   sums[b, index[b, m, k], c] += weights[b, m, k] * values[b, m, c]
//
// It is the gradient of gather_neighbors (K = 1) and of reduce_neighbors. Values are (B, M, C),
// index is (B, M, K) with -1 for an empty slot, and sums are (B, N, C).
#pragma once

#include "common/errors.h"
#include "common/runtime.h"
#include "common/sorted_slots.h"

namespace layerzoo {

struct Scatter {
  DType dtype;
  int64_t clouds;     // B
  int64_t points;     // N
  int64_t queries;    // M
  int64_t neighbors;  // K
  int64_t channels;   // C
  const void* values;
  Indices index;
  const void* weights;     // (B, M, K) of the wide type, or null for ones
  const int32_t* winners;  // (B, M, C), or null: the one slot k, or -1, that a channel goes to
  void* sums;
};

// Sums run in slot order on the CPU, and on a GPU if `sorted` is given.
void scatter_neighbors(const Scatter& scatter, const SortedSlots& sorted, CpuRuntime& runtime);
void scatter_neighbors(const Scatter& scatter, const SortedSlots& sorted, CudaRuntime& runtime);

}  // namespace layerzoo
