// A thread has one point. A warp that lies within one cloud sends only its least cell.
#include "cells_from_zero/cells_from_zero.h"
#include "common/cuda.cuh"

namespace layerzoo {
namespace {

constexpr uint32_t kSign = 1u << 31, kNone = ~0u;

// Floats in the order of unsigned integers, and back.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits & kSign ? ~bits : bits | kSign;
}
__device__ float value_of(uint32_t key) {
  return __uint_as_float(key & kSign ? key ^ kSign : ~key);
}

__global__ void find_least(const CellsFromZero job, uint32_t* least) {
  const int64_t row = min(global_thread(), job.clouds.rows - 1), cloud = job.clouds.of(row);
  const bool shares_cloud = __all_sync(kAllLanes, cloud == __shfl_sync(kAllLanes, cloud, 0));
  float cell[3];
  for (int axis = 0; axis < 3; ++axis) cell[axis] = floorf(job.points[3 * row + axis] / job.size);
  const bool is_finite = isfinite(cell[0]) && isfinite(cell[1]) && isfinite(cell[2]);
  for (int axis = 0; axis < 3; ++axis) {
    uint32_t key = is_finite ? key_of(cell[axis]) : kNone;
    for (int step = 1; step < kWarp && shares_cloud; step *= 2) {
      key = min(key, __shfl_xor_sync(kAllLanes, key, step));
    }
    if (!shares_cloud || threadIdx.x % kWarp == 0) atomicMin(least + 3 * cloud + axis, key);
  }
}

__global__ void subtract_least(const CellsFromZero job, const uint32_t* least) {
  const int64_t row = global_thread();
  if (row >= job.clouds.rows) return;
  const uint32_t* own = least + 3 * job.clouds.of(row);
  for (int axis = 0; axis < 3; ++axis) {
    job.cells[3 * row + axis] = floorf(job.points[3 * row + axis] / job.size) - value_of(own[axis]);
  }
}

}  // namespace

void cells_from_zero(const CellsFromZero& job, CudaRuntime& runtime) {
  const int64_t count = 3 * (job.clouds.count + 1);  // also for rows past the last cloud
  uint32_t* least = runtime.scratch<uint32_t>(count);
  check_cuda(cudaMemsetAsync(least, 0xff, count * sizeof(kNone), runtime.stream()));
  launch(find_least, thread_per_item(job.clouds.rows), runtime, job, least);
  launch(subtract_least, thread_per_item(job.clouds.rows), runtime, job, least);
}

}  // namespace layerzoo
