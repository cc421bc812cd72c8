// A thread walks one query's window. Its warp writes what was found through shared memory, 32
// slots at a time, so that writes run along the table's rows.
#include "common/cuda.cuh"
#include "voxel_neighbors/voxel_neighbors.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 128;

__global__ void insert_rows(const VoxelSearch search, const RowSet set) {
  search.clouds.check(global_thread(), true);
  search.query_clouds.check(global_thread(), true);
  insert_row(search, set, global_thread());
}

__global__ void __launch_bounds__(kThreads)
    walk_windows(const VoxelSearch search, const RowSet set) {
  __shared__ int staged[kThreads][kWarp + 1];
  const int lane = threadIdx.x % kWarp, slots = search.slots;
  const int64_t first_row = global_thread() - lane;
  const int rows = min(search.query_clouds.rows - first_row, int64_t{kWarp});
  const Site site = Site::of(search, search.query, search.query_clouds, global_thread());
  int* entries = search.index + first_row * slots + lane;
  int slot = 0;
  walk_window(search, set, site, site.begin < site.end, [&](int found) {
    const int column = slot++ % kWarp;
    staged[threadIdx.x][column] = found;
    if (column < kWarp - 1 && slot < slots) return;
    __syncwarp();
    for (int row = 0; row < rows && lane <= column; ++row) {
      entries[row * slots] = staged[threadIdx.x - lane + row][lane];
    }
    entries += kWarp;
    __syncwarp();
  });
}

}  // namespace

void voxel_neighbors(const VoxelSearch& search, CudaRuntime& runtime) {
  const int64_t buckets = RowSet::buckets_for(search.clouds.rows);
  const RowSet set = {runtime.scratch<int>(buckets), static_cast<uint32_t>(buckets - 1)};
  check_cuda(cudaMemsetAsync(set.buckets, -1, buckets * sizeof(int), runtime.stream()));
  const int64_t threads = std::max(search.clouds.rows, search.clouds.count + 1);
  launch(insert_rows, thread_per_item(threads), runtime, search, set);
  launch(walk_windows, thread_per_item(search.query_clouds.rows, kThreads), runtime, search, set);
}

}  // namespace layerzoo
