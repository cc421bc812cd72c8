#include <bit>
#include <vector>

#include "sinkhorn/solver.h"

namespace layerzoo {
namespace {

// 2^x for x <= 0, to float's precision and without branches, so that loops over it vectorise.
// The floor keeps products with it out of the slow denormal range.
inline float weight_of(float x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
  x = x < -60 ? -60 : x;
  const float rounded = x + kRounder, f = x - (rounded - kRounder);
  float series = 1.52527338e-5f;  // Taylor's, of 2^f on [-1/2, 1/2]
  for (const float term : {1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f, 5.55041087e-2f,
                           2.40226507e-1f, 6.93147181e-1f, 1.0f}) {
    series = series * f + term;
  }
  return std::bit_cast<float>(std::bit_cast<uint32_t>(series) +
                              (std::bit_cast<uint32_t>(rounded) << 23));
}

inline double weight_of(double x) { return std::exp2(x); }

template <typename T>
Schedule<T> plan(const Solver<T>& solver, int64_t pair) {
  const int64_t lengths[] = {solver.length(pair, 0), solver.length(pair, 1)};
  if (lengths[0] == 0 || lengths[1] == 0) return {};
  const int64_t dimensions = solver.op.dimensions;
  double diagonal = 0;
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    Interval<T> span;
    for (int side = 0; side < 2; ++side) {
      const T* cloud = solver.cloud(pair, side);
      for (int64_t i = 0; i < lengths[side]; ++i) span.include(cloud[i * dimensions + axis]);
    }
    diagonal = std::hypot(diagonal, span.extent());
  }
  return make_schedule<T>(diagonal, solver.op.blur, solver.op.scaling);
}

// A thread's copy of the columns, an axis after the other, and one row's scores against them.
template <typename T>
class RowUpdater {
 public:
  explicit RowUpdater(const Softmin<T>& task)
      : task_(task),
        count_(task.column_count),
        axes_(task.dimensions * count_),
        potentials_(count_),
        scores_(count_) {
    for (int64_t j = 0; j < count_; ++j) {
      potentials_[j] = task.column_potential(j);
      for (int64_t axis = 0; axis < task.dimensions; ++axis) {
        axes_[axis * count_ + j] = task.columns[j * task.dimensions + axis] * task.inverse_unit;
      }
    }
  }

  void update(int64_t row) {
    const int64_t count = count_, dimensions = task_.dimensions;
    const T sharpness = task_.sharpness;
    T* scores = scores_.data();
    T peak = 0;
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      const T *before = axis ? scores : potentials_.data(), *along = &axes_[axis * count];
      const T own = coordinate(row, axis);
      peak = -Interval<T>::kInfinity;  // that of the last axis stands
#pragma omp simd reduction(max : peak)
      for (int64_t j = 0; j < count; ++j) {
        scores[j] = before[j] - (own - along[j]) * (own - along[j]);
        peak = scores[j] > peak ? scores[j] : peak;
      }
    }
    T weight = 0;
#pragma omp simd reduction(+ : weight)
    for (int64_t j = 0; j < count; ++j) {
      scores[j] = weight_of((scores[j] - peak) * sharpness);
      weight += scores[j];
    }
    task_.store(row, peak, weight);
    if (!task_.slopes) return;
    for (int64_t axis = 0; axis < dimensions; ++axis) {
      const T own = coordinate(row, axis), *along = &axes_[axis * count];
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t j = 0; j < count; ++j) sum += scores[j] * (own - along[j]);
      task_.slopes[row * dimensions + axis] = sum / weight;
    }
  }

 private:
  T coordinate(int64_t row, int64_t axis) const {
    return task_.rows[row * task_.dimensions + axis] * task_.inverse_unit;
  }

  const Softmin<T> task_;
  const int64_t count_;
  std::vector<T> axes_, potentials_, scores_;
};

// Updates the potentials in slots [begin, end) of the batch.
template <typename T>
void update_slots(const Solver<T>& solver, int64_t pass, int64_t begin, int64_t end) {
  const auto first_of = [&](int64_t pair) { return solver.first_slot(pair, 0, 0); };
  for (int64_t pair = find_cloud(solver.op.batch[0], begin, first_of); first_of(pair) < end;
       ++pair) {
    if (pass >= solver.schedules[pair].passes) continue;
    for (int which = 0; which < 4; ++which) {
      const Softmin<T> task = solver.softmin(pair, pass, which / 2, which % 2);
      const int64_t first = solver.first_slot(pair, which / 2, which % 2);
      const int64_t start = std::max<int64_t>(begin - first, 0);
      const int64_t stop = std::min(end - first, task.row_count);
      if (start >= stop) continue;
      RowUpdater<T> updater(task);
      for (int64_t row = start; row < stop; ++row) updater.update(row);
    }
  }
}

}  // namespace

template <typename T>
void sinkhorn_divergence(const Sinkhorn<T>& op, CpuRuntime& runtime) {
  const Solver<T> solver(op, runtime);
  int64_t passes = 0;
  for (int64_t pair = 0; pair < solver.pairs(); ++pair) {
    solver.schedules[pair] = plan(solver, pair);
    passes = std::max(passes, solver.schedules[pair].passes);
  }
  for (int64_t pass = 0; pass < passes; ++pass) {
    runtime.parallel_for(
        solver.slots(), grain_for(solver.slots() / solver.pairs()),
        [&](int64_t begin, int64_t end) { update_slots(solver, pass, begin, end); });
  }
  for (int64_t pair = 0; pair < solver.pairs(); ++pair) {
    op.divergence[pair] = solver.conclude(pair, 0, 0, 1) + solver.conclude(pair, 1, 0, 1);
  }
}

template void sinkhorn_divergence(const Sinkhorn<float>&, CpuRuntime&);
template void sinkhorn_divergence(const Sinkhorn<double>&, CpuRuntime&);

}  // namespace layerzoo
