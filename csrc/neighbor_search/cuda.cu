#include "common/cuda.cuh"
#include "neighbor_search/distance_gradient.h"
#include "neighbor_search/narrow.h"

namespace layerzoo {
namespace {

// A thread per query and axis.
template <typename T>
__global__ void pull_neighbors(DistanceGradient gradient) {
  const int64_t row = global_thread() / gradient.dimensions;
  if (row >= gradient.clouds * gradient.queries) return;
  gradient.pull<T>(row, global_thread() % gradient.dimensions,
                   [](T* sum, T term) { atomicAdd(sum, term); });
}

__global__ void narrow_slots(const Narrowing narrowing) {
  if (global_thread() < narrowing.slots) narrowing.write(global_thread());
}

}  // namespace

void distance_gradient(const DistanceGradient& gradient, CudaRuntime& runtime) {
  const int64_t axes = gradient.clouds * gradient.dimensions;
  clear(gradient.points_grad, axes * gradient.length * size_of(gradient.dtype), runtime);
  launch(gradient.dtype == DType::kFloat64 ? pull_neighbors<double> : pull_neighbors<float>,
         thread_per_item(axes * gradient.queries), runtime, gradient);
}

void narrow_neighbors(const Narrowing& narrowing, CudaRuntime& runtime) {
  launch(narrow_slots, thread_per_item(narrowing.slots), runtime, narrowing);
}

}  // namespace layerzoo
