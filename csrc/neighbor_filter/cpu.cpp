#include <algorithm>

#include "neighbor_filter/neighbor_filter.h"

namespace layerzoo {
namespace {

// Calls body(row, piece, its first point, its number of points) for each piece of each result row.
template <typename Body>
void for_pieces(const NeighborFilter& op, CpuRuntime& runtime, const Body& body) {
  const int64_t pieces = ceil_div(op.points, kFilterPiece);
  const int64_t grain = grain_for(op.k * std::min(op.points, kFilterPiece));
  runtime.parallel_for(op.result_rows() * pieces, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % pieces * kFilterPiece;
      body(i / pieces, i % pieces, first, std::min(kFilterPiece, op.points - first));
    }
  });
}

template <typename T, typename W = Wide<T>>
void filter(const NeighborFilter& op, T* result, CpuRuntime& runtime) {
  for_pieces(op, runtime, [&](int64_t row, int64_t, int64_t first, int64_t count) {
    const FilterRow<T> in(op, row);
    W sums[kFilterPiece];
    std::fill_n(sums, count, 0);
    for (int64_t slot = 0; slot < op.k; ++slot) {
      const T* values = in.map + slot * op.points + first;
      const W *offsets = in.offsets + slot * op.points + first, tap = in.taps[slot],
              slope = in.slopes[slot];
      for (int64_t i = 0; i < count; ++i) sums[i] += W(values[i]) * (tap + slope * offsets[i]);
    }
    for (int64_t i = 0; i < count; ++i) result[row * op.points + first + i] = T(sums[i] / op.k);
  });
}

template <typename T, typename W = Wide<T>>
void backward(const NeighborFilter& op, const FilterGradient& grads, CpuRuntime& runtime) {
  const int64_t parts = op.clouds * ceil_div(op.points, kFilterPiece);
  auto* sums = runtime.scratch<WeightSums<W>>(parts * op.weights());
  for_pieces(op, runtime, [&](int64_t row, int64_t piece, int64_t first, int64_t count) {
    const FilterRow<T> in(op, row);
    const T* upstream = static_cast<const T*>(grads.upstream) + row * op.points + first;
    W shares[kFilterPiece];
    for (int64_t i = 0; i < count; ++i) shares[i] = W(upstream[i]) / op.k;
    for (int64_t slot = 0; slot < op.k; ++slot) {
      const int64_t start = slot * op.points + first;
      const T* values = in.map + start;
      const W *offsets = in.offsets + start, tap = in.taps[slot], slope = in.slopes[slot];
      T* gradient = static_cast<T*>(grads.maps[in.axis]) + in.in_map + start;
      W tap_sum = 0, slope_sum = 0;
#pragma omp simd reduction(+ : tap_sum, slope_sum)
      for (int64_t i = 0; i < count; ++i) {
        const W product = shares[i] * W(values[i]);
        tap_sum += product;
        slope_sum += product * offsets[i];
        gradient[i] = T(shares[i] * (tap + slope * offsets[i]));
      }
      sums[(piece * op.result_rows() + row) * op.k + slot] = {tap_sum, slope_sum};
    }
  });
  for (int64_t weight = 0; weight < op.weights(); ++weight) {
    add_parts(op, grads, sums, parts, weight);
  }
}

}  // namespace

void filter_neighbors(const NeighborFilter& op, void* result, CpuRuntime& runtime) {
  dispatch(op.dtype, [&]<typename T>() { filter(op, static_cast<T*>(result), runtime); });
}

void filter_backward(const NeighborFilter& op, const FilterGradient& grads, CpuRuntime& runtime) {
  dispatch(op.dtype, [&]<typename T>() { backward<T>(op, grads, runtime); });
}

}  // namespace layerzoo
