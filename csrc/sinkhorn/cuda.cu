// Three launches: plan each pair's scales, run all the passes, and sum up. The number of passes
// depends on the data, so they run in one cooperative kernel and the host never learns it.
#include <cooperative_groups.h>

#include "packed/pair_tiling.h"
#include "sinkhorn/sweeps.cuh"

namespace layerzoo {
namespace {

using PassCount = unsigned long long;

// The union of the block's intervals, in every thread.
template <typename T>
__device__ Interval<T> block_union(Interval<T> span) {
  __shared__ T lows[kSweepWarps], highs[kSweepWarps];
  for (int step = kWarp / 2; step > 0; step /= 2) {
    span.low = fmin(span.low, __shfl_xor_sync(kAllLanes, span.low, step));
    span.high = fmax(span.high, __shfl_xor_sync(kAllLanes, span.high, step));
  }
  __syncthreads();
  if (threadIdx.x % kWarp == 0) {
    lows[threadIdx.x / kWarp] = span.low;
    highs[threadIdx.x / kWarp] = span.high;
  }
  __syncthreads();
  for (int warp = 0; warp < kSweepWarps; ++warp) {
    span = {fmin(span.low, lows[warp]), fmax(span.high, highs[warp])};
  }
  return span;
}

// A block to a pair.
template <typename T>
__global__ void plan(const __grid_constant__ Solver<T> solver, PassCount* most_passes) {
  const int64_t pair = blockIdx.x, dimensions = solver.op.dimensions;
  const int64_t lengths[] = {solver.length(pair, 0), solver.length(pair, 1)};
  double diagonal = 0;
  for (int64_t axis = 0; axis < dimensions; ++axis) {
    Interval<T> span;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const T* cloud = solver.cloud(pair, side);
      for (int64_t i = threadIdx.x; i < lengths[side]; i += blockDim.x) {
        span.include(cloud[i * dimensions + axis]);
      }
    }
    span = block_union(span);
    if (threadIdx.x == 0) diagonal = hypot(diagonal, span.extent());
  }
  if (threadIdx.x > 0) return;
  const Schedule<T> schedule = lengths[0] && lengths[1]
                                   ? make_schedule<T>(diagonal, solver.op.blur, solver.op.scaling)
                                   : Schedule<T>{};
  solver.schedules[pair] = schedule;
  atomicMax(most_passes, static_cast<PassCount>(schedule.passes));
}

// A tile is `Sweep::kRows` points of x or y, towards x or y. Blocks stride over the batch's tiles.
template <typename Sweep, typename T = typename Sweep::Value>
__global__ void __launch_bounds__(kSweepThreads, 2)
    anneal(const __grid_constant__ Solver<T> solver, const PassCount* most_passes,
           const __grid_constant__ PairTiling tiling) {
  const int64_t passes = *most_passes;
  const int tiles = 2 * tiling.total;
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (pass > 0) cooperative_groups::this_grid().sync();
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const auto [pair, from, first_row] = tiling[tile / 2];
      if (pass >= solver.schedules[pair].passes || first_row >= solver.length(pair, from)) continue;
      Sweep::run(solver.softmin(pair, pass, from, tile % 2), first_row);
    }
  }
}

// A block to a pair.
template <typename T>
__global__ void conclude(const __grid_constant__ Solver<T> solver) {
  const int64_t pair = blockIdx.x;
  const double sum = block_sum(solver.conclude(pair, 0, threadIdx.x, blockDim.x) +
                               solver.conclude(pair, 1, threadIdx.x, blockDim.x));
  if (threadIdx.x == 0) solver.op.divergence[pair] = sum;
}

template <typename Sweep, typename T>
void run_passes(Solver<T> solver, const PassCount* most_passes, CudaRuntime& runtime) {
  PairTiling tiling(solver.op.batch, Sweep::kRows);
  const int64_t tiles = 2 * tiling.total;
  if (tiles == 0) return;
  if (tiles > INT32_MAX / 2) throw std::invalid_argument("the input is too large for one launch");
  int resident;
  const void* kernel = reinterpret_cast<const void*>(anneal<Sweep>);  // as CUDA 12.0 takes it
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kSweepThreads, 0));
  const unsigned blocks = std::min<int64_t>(tiles, resident * multiprocessors());
  void* arguments[] = {&solver, &most_passes, &tiling};
  check_cuda(
      cudaLaunchCooperativeKernel(kernel, blocks, kSweepThreads, arguments, 0, runtime.stream()));
}

}  // namespace

template <typename T>
void sinkhorn_divergence(const Sinkhorn<T>& op, CudaRuntime& runtime) {
  const Solver<T> solver(op, runtime);
  PassCount* most_passes = runtime.scratch<PassCount>(1);
  clear(most_passes, sizeof(PassCount), runtime);
  launch(plan<T>, {solver.pairs(), kSweepThreads}, runtime, solver, most_passes);
  using LowDimensionalSweep =
      std::conditional_t<std::is_same_v<T, float>, TiledSweep, WarpSweep<T>>;
  if (op.dimensions <= 3) {
    run_passes<LowDimensionalSweep>(solver, most_passes, runtime);
  } else {
    run_passes<WarpSweep<T>>(solver, most_passes, runtime);
  }
  launch(conclude<T>, {solver.pairs(), 512}, runtime, solver);
}

template void sinkhorn_divergence(const Sinkhorn<float>&, CudaRuntime&);
template void sinkhorn_divergence(const Sinkhorn<double>&, CudaRuntime&);

}  // namespace layerzoo
