// A thread walks one query's window. Its warp first marks all its slots as empty, in whole lines,
// which the few scattered writes then find in L2.
#include "common/cuda.cuh"
#include "voxel_neighbors/voxel_neighbors.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 128;

__global__ void insert_rows(const VoxelSearch search, const Blocks filed) {
  search.clouds.check(global_thread(), true);
  search.query_clouds.check(global_thread(), true);
  filed.insert(search, global_thread());
}

__global__ void __launch_bounds__(kThreads)
    walk_windows(const VoxelSearch search, const Blocks filed) {
  const int lane = threadIdx.x % kWarp;
  const int64_t first_row = global_thread() - lane;
  const int count = min(search.query_clouds.rows - first_row, int64_t{kWarp}) * search.slots;
  int* entries = search.index + first_row * search.slots;
  for (int i = lane; i < count / 4; i += kWarp) store_pack<4>(entries + 4 * i, {-1, -1, -1, -1});
  if (lane < count % 4) entries[count - 1 - lane] = -1;
  __syncwarp();
  find_neighbors(search, filed, global_thread());
}

}  // namespace

void voxel_neighbors(const VoxelSearch& search, CudaRuntime& runtime) {
  const int64_t size = Blocks::size_for(search.clouds.rows);
  int* memory = runtime.scratch<int>(size);
  check_cuda(cudaMemsetAsync(memory, -1, size * sizeof(int), runtime.stream()));
  const Blocks filed(memory, search.clouds.rows);
  const int64_t threads = std::max(search.clouds.rows, search.clouds.count + 1);
  launch(insert_rows, thread_per_item(threads), runtime, search, filed);
  launch(walk_windows, thread_per_item(search.query_clouds.rows, kThreads), runtime, search, filed);
}

}  // namespace layerzoo
