// The gradient of the squared distances that a search returned, in any number of dimensions:
//
//   pull = 2 * grad[b, m, j] * (query[b, m] - points[b, index[b, m, j]])
//
// is added to the query's gradient and taken from the point's. Empty slots (-1) add nothing.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct DistanceGradient {
  DType dtype;  // float32 or float64
  int64_t clouds, queries, length, k, dimensions;
  const void* grad;    // (B, M, k)
  const void* query;   // (B, M, D)
  const void* points;  // (B, N, D)
  Indices index;       // (B, M, k)
  void* query_grad;    // (B, M, D)
  void* points_grad;   // (B, N, D), summed in slot order on the CPU and atomically on a GPU

  // Writes one axis of a query's gradient, and calls add(address, value) for its neighbours'.
  template <typename T, typename Add>
  LZ_INLINE void pull(int64_t row, int64_t axis, const Add& add) const {
    const int64_t first_point = row / queries * length, own = row * dimensions + axis;
    T total = 0;
    for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
      const int64_t neighbor = checked_index(index[slot], length);
      if (neighbor < 0) continue;
      const int64_t other = (first_point + neighbor) * dimensions + axis;
      const T offset = static_cast<const T*>(query)[own] - static_cast<const T*>(points)[other];
      const T term = 2 * static_cast<const T*>(grad)[slot] * offset;
      total += term;
      add(static_cast<T*>(points_grad) + other, -term);
    }
    static_cast<T*>(query_grad)[own] = total;
  }
};

void distance_gradient(const DistanceGradient& gradient, CpuRuntime& runtime);
void distance_gradient(const DistanceGradient& gradient, CudaRuntime& runtime);

}  // namespace layerzoo
