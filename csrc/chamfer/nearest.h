// The search for one side's nearest points, where no fused kernel does it.
#pragma once

#include "chamfer/chamfer.h"
#include "spatial/search.h"

namespace layerzoo {

// For D <= kMaxSearchDimensions.
template <typename T>
Search nearest_search(const Chamfer<T>& op, int side, int64_t* nearest, T* squared) {
  Search search{.dtype = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32,
                .dimensions = static_cast<int>(op.dimensions),
                .query = op.points[side],
                .points = op.points[1 - side],
                .query_batch = op.batch[side],
                .batch = op.batch[1 - side],
                .k = 1};
  search.as_rows = is_packed(op.batch[side]);
  search.index = nearest;
  search.squared_distance = squared;
  return search;
}

// For any D: tries every point for one row of the batch.
template <typename T>
LZ_INLINE void try_every_point(const Chamfer<T>& op, int side, int64_t row, int64_t* nearest,
                               T* squared) {
  const auto [pair, i] = locate_row(op.batch[side], row);
  const int64_t candidates = i < op.counted(side, pair) ? op.batch[1 - side].length(pair) : 0;
  int64_t best = -1;
  T least = std::numeric_limits<T>::infinity();
  for (int64_t j = 0; j < candidates; ++j) {
    const T distance =
        squared_distance(op.point(side, pair, i), op.point(1 - side, pair, j), op.dimensions);
    if (distance < least) least = distance, best = j;
  }
  nearest[row] = op.index_of(1 - side, pair, best);
  squared[row] = least;
}

}  // namespace layerzoo
