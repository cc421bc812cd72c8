// A thread has one point, and after the sort one place. Warps count the voxels that start in them,
// and a scan of those counts gives every voxel its number.
#include <bit>

#include "common/cuda.cuh"
#include "primitives/scan.cuh"
#include "primitives/sort.cuh"
#include "voxelize/voxelize.h"

namespace layerzoo {
namespace {

constexpr int kNarrowBits = 16;

// The cloud above the Z-order of a narrow cell, so that one sort orders both.
__device__ uint64_t narrow_key(Cell cell, bool& is_out_of_range) {
  for (int& at : cell.at) {
    const unsigned shifted = at + (1 << (kNarrowBits - 1));
    is_out_of_range |= shifted >> kNarrowBits != 0;
    at = static_cast<int>(shifted % (1 << kNarrowBits)) - kCellLimit;
  }
  return static_cast<uint64_t>(cell.cloud) << 3 * kNarrowBits | z_order(cell);
}

__global__ void find_cells(const Voxelization job, Cell* cells, uint64_t* keys, int* rows) {
  const int64_t row = global_thread();
  job.clouds.check(row, false);
  if (row >= job.rows) return;
  bool is_out;
  const Cell cell = job.dtype == DType::kFloat64 ? cell_of<double>(job, row, is_out)
                                                 : cell_of<float>(job, row, is_out);
  const uint64_t wide_key = cell.cloud < job.clouds.count ? z_order(cell) : ~uint64_t{0};
  keys[row] = job.narrow ? narrow_key(cell, is_out) : wide_key;
  if (is_out) {
    int64_t* fault = job.summary + job.levels * (job.clouds.count + 1);
    atomicMax(reinterpret_cast<long long*>(fault), static_cast<long long>(row + 1));
  }
  cells[row] = cell;
  rows[row] = row;
}

__global__ void key_by_cloud(int64_t count, const Cell* cells, const int* sorted, uint64_t* keys,
                             int* rows) {
  const int64_t position = global_thread();
  if (position >= count) return;
  const int row = sorted[position];
  keys[position] = cells[row].cloud;
  rows[position] = row;
}

// `counts` is (L, warps).
template <bool kWrites>
__global__ void number_voxels(const Voxelization job, const Cell* cells, const int* sorted,
                              int* counts, int64_t warps) {
  const int64_t warp = global_thread() / kWarp;
  if (warp >= warps) return;
  const int lane = threadIdx.x % kWarp;
  const Place place(job, cells, sorted, global_thread());
  int member = 0;
  for (int level = 0; level < job.levels; ++level) {
    const unsigned starters = __ballot_sync(kAllLanes, place.starts_voxel(level));
    int& count = counts[level * warps + warp];
    if constexpr (kWrites) {
      const int voxel = count + __popc(starters << (kWarp - 1 - lane)) - 1;
      place.write(job, level, voxel, member);
      member = voxel;
    } else if (lane == 0) {
      count = __popc(starters);
    }
  }
}

}  // namespace

void voxelize(const Voxelization& job, CudaRuntime& runtime) {
  const int64_t clouds = job.clouds.count, warps = job.rows / kWarp + 1;
  Cell* cells = runtime.scratch<Cell>(job.rows);
  uint64_t* keys = runtime.scratch<uint64_t>(2 * job.rows);
  int* rows = runtime.scratch<int>(2 * job.rows + job.levels * warps);
  int* counts = rows + 2 * job.rows;

  clear(job.summary + job.levels * (clouds + 1), sizeof(int64_t), runtime);
  launch(find_cells, thread_per_item(std::max(job.rows, clouds + 1)), runtime, job, cells, keys,
         rows);
  const int cloud_bits = std::bit_width<uint64_t>(clouds);
  const int key_bits = job.narrow ? 3 * kNarrowBits + cloud_bits : 64;
  const int* sorted = sort_rows(keys, rows, job.rows, key_bits, runtime);
  if (clouds > 1 && !job.narrow) {
    launch(key_by_cloud, thread_per_item(job.rows), runtime, job.rows, cells, sorted, keys, rows);
    sorted = sort_rows(keys, rows, job.rows, cloud_bits, runtime);
  }
  const Grid grid = thread_per_item(warps * kWarp);
  launch(number_voxels<false>, grid, runtime, job, cells, sorted, counts, warps);
  scan_rows(counts, job.levels, warps, runtime);
  launch(number_voxels<true>, grid, runtime, job, cells, sorted, counts, warps);
}

}  // namespace layerzoo
