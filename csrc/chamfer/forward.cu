// Each tile's share of its pair's loss comes from a kernel that also searches or, for the rarer
// kinds of input, from a search in each direction and a sum. A last kernel adds the shares.
#include "chamfer/leaf_walk.cuh"
#include "chamfer/nearest.h"
#include "chamfer/scan.cuh"

namespace layerzoo {
namespace {

template <typename T>
__global__ void search_any_dimensions(const __grid_constant__ Chamfer<T> op, int side,
                                      int64_t* nearest, T* squared) {
  const int64_t row = global_thread();
  if (row < op.batch[side].rows) try_every_point(op, side, row, nearest, squared);
}

template <typename T>
__global__ void sum_tiles(const __grid_constant__ Chamfer<T> op, const T* x_squared,
                          const T* y_squared, const __grid_constant__ ChamferResult<T> result,
                          PairTiling tiling, double* shares) {
  const auto [pair, side, first_row] = tiling[blockIdx.x];
  const T* squared = side ? y_squared : x_squared;
  const int64_t count = op.counted(side, pair), end = min(first_row + tiling.rows, count);
  double sum = 0;
  for (int64_t i = first_row + threadIdx.x; i < end; i += blockDim.x) {
    const int64_t row = op.row(side, pair, i);
    sum += op.term(side, pair, i, squared[row], result.nearest[side][row]);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) shares[blockIdx.x] = count ? sum / count : 0;
}

// A block to a value of the loss.
template <typename T>
__global__ void sum_shares(const __grid_constant__ Chamfer<T> op, const double* shares,
                           PairTiling tiling, T* loss) {
  const int64_t end =
      op.reduction == Reduction::kNone ? tiling.first(blockIdx.x + 1) : tiling.total;
  double sum = 0;
  for (int64_t i = tiling.first(blockIdx.x) + threadIdx.x; i < end; i += blockDim.x)
    sum += shares[i];
  sum = block_sum(sum) / block_divisor(op);
  if (threadIdx.x == 0) loss[blockIdx.x] = sum;
}

template <typename T>
Shares search_each_side(const Chamfer<T>& op, const ChamferResult<T>& result,
                        CudaRuntime& runtime) {
  T* squared[2];
  for (int side = 0; side < 2; ++side) {
    squared[side] = runtime.scratch<T>(op.batch[side].rows);
    if (op.dimensions <= kMaxSearchDimensions) {
      find_neighbors(nearest_search(op, side, result.nearest[side], squared[side]), runtime);
    } else {
      launch(search_any_dimensions<T>, thread_per_item(op.batch[side].rows, 64), runtime, op, side,
             result.nearest[side], squared[side]);
    }
  }
  const Shares shares(op, 1024, runtime);
  launch(sum_tiles<T>, {shares.tiling.total, 256}, runtime, op, squared[0], squared[1], result,
         shares.tiling, shares.values);
  return shares;
}

template <typename T>
Shares find_shares(const Chamfer<T>& op, const ChamferResult<T>& result, CudaRuntime& runtime) {
  if constexpr (std::is_same_v<T, float>) {
    const double fewer = std::min(typical_length(op.batch[0]), typical_length(op.batch[1]));
    const double more = std::max(typical_length(op.batch[0]), typical_length(op.batch[1]));
    // One pair of a packed batch may hold nearly all its rows; its scan must stay short too.
    const bool is_bounded = std::max(op.batch[0].capacity, op.batch[1].capacity) <= 1 << 17;
    const double rows = op.batch[0].rows + op.batch[1].rows;
    // On an H200, a tree costs as much as this many pairs of points.
    const bool is_small =
        is_bounded && more <= 32768 && op.pairs() * fewer * more <= 2.5e8 + 400 * rows;
    if (op.dimensions <= 3 && is_small) return chamfer::scan_pairs(op, result, runtime);
    // The points in a leaf of a much sparser cloud have no neighbours in common.
    if (op.dimensions <= 3 && more <= 8 * fewer && rows > 0 && rows <= kMaxSearchRows) {
      return chamfer::walk_leaves(op, result, runtime);
    }
  }
  return search_each_side(op, result, runtime);
}

}  // namespace

template <typename T>
void chamfer_distance(const Chamfer<T>& op, const ChamferResult<T>& result, CudaRuntime& runtime) {
  const auto [tiling, shares] = find_shares(op, result, runtime);
  const bool per_pair = op.reduction == Reduction::kNone;
  launch(sum_shares<T>, {per_pair ? op.pairs() : 1, per_pair ? 128 : 1024}, runtime, op, shares,
         tiling, result.loss);
}

template void chamfer_distance(const Chamfer<float>&, const ChamferResult<float>&, CudaRuntime&);
template void chamfer_distance(const Chamfer<double>&, const ChamferResult<double>&, CudaRuntime&);

}  // namespace layerzoo
