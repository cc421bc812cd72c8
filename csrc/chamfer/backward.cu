// A thread to a point. Each writes its own pull; then the pulls are taken from the neighbours, with
// atomics or, to repeat bit for bit, by each neighbour in the order of a sorted list.
#include "chamfer/pull.h"
#include "chamfer/tiles.cuh"
#include "common/sorted_slots.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 256;

enum class Step { kWriteOwn, kSubtractAtomically, kSubtractInOrder };

template <typename T>
struct Backward {
  Chamfer<T> op;
  ChamferGradient<T> grads;
  PairTiling tiling;
  int64_t known_divisor;
  const int64_t* counted_divisor = nullptr;  // takes its place when lengths decide it
  const int64_t* list_starts[2] = {};        // for each side, of the points that chose its points
};

template <typename T>
__global__ void count_divisor(const __grid_constant__ Chamfer<T> op, int64_t* divisor) {
  const int64_t pairs = block_divisor(op);
  if (threadIdx.x == 0) *divisor = pairs;
}

template <typename T>
__global__ void apply_pulls(const __grid_constant__ Backward<T> task, Step step) {
  const Chamfer<T>& op = task.op;
  const auto [pair, side, first_row] = task.tiling[blockIdx.x];
  const int64_t i = first_row + threadIdx.x, dimensions = op.dimensions;
  if (i >= room_of(op.batch[side], pair)) return;
  const int64_t divisor = task.counted_divisor ? *task.counted_divisor : task.known_divisor;
  T* own = task.grads.gradient[side] + op.row(side, pair, i) * dimensions;

  if (step == Step::kSubtractInOrder) {
    const int64_t* list =
        task.list_starts[side] + op.row(side, pair, i) + (is_packed(op.batch[side]) ? 0 : pair);
    for (int64_t place = list[0]; place < list[1]; ++place) {
      const int64_t chooser =
          task.grads.sorted[1 - side].slots[place] - op.first_index(1 - side, pair);
      const Pull<T> pull(op, task.grads, divisor, 1 - side, pair, chooser);
      for (int64_t axis = 0; axis < dimensions; ++axis) own[axis] -= pull[axis];
    }
    return;
  }
  const Pull<T> pull(op, task.grads, divisor, side, pair, i);
  if (step == Step::kWriteOwn) {
    for (int64_t axis = 0; axis < dimensions; ++axis) own[axis] = pull[axis];
  } else if (pull.neighbor >= 0) {
    T* other = task.grads.gradient[1 - side] + op.row(1 - side, pair, pull.neighbor) * dimensions;
    for (int64_t axis = 0; axis < dimensions; ++axis) atomicAdd(other + axis, -pull[axis]);
  }
}

}  // namespace

template <typename T>
void chamfer_backward(const Chamfer<T>& op, const ChamferGradient<T>& grads, CudaRuntime& runtime) {
  const bool is_mean = op.reduction == Reduction::kMean;
  Backward<T> task{op, grads, PairTiling(op.batch, kThreads), is_mean ? op.pairs() : 1};
  const bool packed = is_packed(op.batch[0]);  // then each side has one sorted table in all
  if (is_mean && (packed || op.batch[0].lengths || op.batch[1].lengths)) {
    int64_t* divisor = runtime.scratch<int64_t>(1);
    launch(count_divisor<T>, {1, kThreads}, runtime, op, divisor);
    task.counted_divisor = divisor;
  }
  const bool in_order = grads.sorted[0] && grads.sorted[1];
  for (int side = 0; in_order && side < 2; ++side) {
    task.list_starts[side] =
        list_starts(grads.sorted[1 - side], packed ? 1 : op.pairs(), op.batch[1 - side].capacity,
                    op.batch[side].capacity, 0, runtime);
  }
  const Grid grid{task.tiling.total, kThreads};
  launch(apply_pulls<T>, grid, runtime, task, Step::kWriteOwn);
  launch(apply_pulls<T>, grid, runtime, task,
         in_order ? Step::kSubtractInOrder : Step::kSubtractAtomically);
}

template void chamfer_backward(const Chamfer<float>&, const ChamferGradient<float>&, CudaRuntime&);
template void chamfer_backward(const Chamfer<double>&, const ChamferGradient<double>&,
                               CudaRuntime&);

}  // namespace layerzoo
