#include "chamfer/nearest.h"
#include "chamfer/pull.h"

namespace layerzoo {
namespace {

template <typename T>
int64_t divisor_of(const Chamfer<T>& op) {
  if (op.reduction != Reduction::kMean) return 1;
  int64_t pairs = 0;
  for (int64_t pair = 0; pair < op.pairs(); ++pair) pairs += op.counted(0, pair) > 0;
  return std::max<int64_t>(pairs, 1);
}

template <typename T>
const T* find_nearest(const Chamfer<T>& op, int side, int64_t* nearest, CpuRuntime& runtime) {
  T* squared = runtime.scratch<T>(op.batch[side].rows);
  if (op.dimensions <= kMaxSearchDimensions) {
    find_neighbors(nearest_search(op, side, nearest, squared), runtime);
    return squared;
  }
  const int64_t grain = grain_for(typical_length(op.batch[1 - side]) * op.dimensions);
  runtime.parallel_for(op.batch[side].rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) try_every_point(op, side, row, nearest, squared);
  });
  return squared;
}

// One cloud's gradient: its own points' pulls, less those of the points that chose them.
template <typename T>
void sum_pulls(const Chamfer<T>& op, const ChamferGradient<T>& grads, int64_t divisor, int side,
               int64_t pair) {
  const int64_t dimensions = op.dimensions;
  T* gradient = grads.gradient[side] + op.row(side, pair, 0) * dimensions;
  for (int64_t i = 0; i < room_of(op.batch[side], pair); ++i) {
    const Pull<T> pull(op, grads, divisor, side, pair, i);
    for (int64_t axis = 0; axis < dimensions; ++axis) gradient[i * dimensions + axis] = pull[axis];
  }
  for (int64_t j = 0; j < room_of(op.batch[1 - side], pair); ++j) {
    const Pull<T> pull(op, grads, divisor, 1 - side, pair, j);
    if (pull.neighbor < 0) continue;
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      gradient[pull.neighbor * dimensions + axis] -= pull[axis];
    }
  }
}

}  // namespace

template <typename T>
void chamfer_distance(const Chamfer<T>& op, const ChamferResult<T>& result, CpuRuntime& runtime) {
  const T* squared[] = {find_nearest(op, 0, result.nearest[0], runtime),
                        find_nearest(op, 1, result.nearest[1], runtime)};
  double total = 0;
  for (int64_t pair = 0; pair < op.pairs(); ++pair) {
    double loss = 0;
    for (int side = 0; side < 2; ++side) {
      const int64_t count = op.counted(side, pair);
      double sum = 0;
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = op.row(side, pair, i);
        sum += op.term(side, pair, i, squared[side][row], result.nearest[side][row]);
      }
      if (count > 0) loss += sum / count;
    }
    if (op.reduction == Reduction::kNone) result.loss[pair] = loss;
    total += loss;
  }
  if (op.reduction != Reduction::kNone) *result.loss = total / divisor_of(op);
}

template <typename T>
void chamfer_backward(const Chamfer<T>& op, const ChamferGradient<T>& grads, CpuRuntime& runtime) {
  const int64_t divisor = divisor_of(op);
  const int64_t grain =
      grain_for((typical_length(op.batch[0]) + typical_length(op.batch[1])) * op.dimensions);
  runtime.parallel_for(2 * op.pairs(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin; cloud < end; ++cloud) {
      sum_pulls(op, grads, divisor, cloud % 2, cloud / 2);
    }
  });
}

template void chamfer_distance(const Chamfer<float>&, const ChamferResult<float>&, CpuRuntime&);
template void chamfer_distance(const Chamfer<double>&, const ChamferResult<double>&, CpuRuntime&);
template void chamfer_backward(const Chamfer<float>&, const ChamferGradient<float>&, CpuRuntime&);
template void chamfer_backward(const Chamfer<double>&, const ChamferGradient<double>&, CpuRuntime&);

}  // namespace layerzoo
