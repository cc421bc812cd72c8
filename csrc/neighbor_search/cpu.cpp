#include <algorithm>

#include "neighbor_search/distance_gradient.h"
#include "neighbor_search/narrow.h"

namespace layerzoo {
namespace {

// A thread per cloud, so that no two add to one point.
template <typename T>
void pull_clouds(const DistanceGradient& gradient, CpuRuntime& runtime) {
  const int64_t cloud_size = gradient.length * gradient.dimensions;
  const int64_t grain = grain_for(gradient.queries * gradient.k * gradient.dimensions);
  runtime.parallel_for(gradient.clouds, grain, [&](int64_t begin, int64_t end) {
    T* points_grad = static_cast<T*>(gradient.points_grad);
    std::fill(points_grad + begin * cloud_size, points_grad + end * cloud_size, T{0});
    for (int64_t row = begin * gradient.queries; row < end * gradient.queries; ++row) {
      for (int64_t axis = 0; axis < gradient.dimensions; ++axis) {
        gradient.pull<T>(row, axis, [](T* sum, T term) { *sum += term; });
      }
    }
  });
}

}  // namespace

void distance_gradient(const DistanceGradient& gradient, CpuRuntime& runtime) {
  if (gradient.dtype == DType::kFloat64) return pull_clouds<double>(gradient, runtime);
  pull_clouds<float>(gradient, runtime);
}

void narrow_neighbors(const Narrowing& narrowing, CpuRuntime& runtime) {
  runtime.parallel_for(narrowing.slots, grain_for(2), [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) narrowing.write(slot);
  });
}

}  // namespace layerzoo
