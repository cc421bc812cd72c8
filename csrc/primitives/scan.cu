// A block walks each row. Callers scan one count for many items, so rows are short.
#include <cub/block/block_scan.cuh>

#include "common/cuda.cuh"
#include "primitives/scan.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 1024;
constexpr int kItems = 8;

__global__ void __launch_bounds__(kThreads) scan_row(int* counts, int64_t length) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int* row = counts + blockIdx.x * length;
  int before = 0;
  for (int64_t begin = 0; begin < length; begin += kThreads * kItems) {
    const int64_t first = begin + threadIdx.x * kItems;
    int items[kItems], total;
    for (int i = 0; i < kItems; ++i) items[i] = first + i < length ? row[first + i] : 0;
    Scan(storage).ExclusiveSum(items, items, total);
    for (int i = 0; i < kItems; ++i) {
      if (first + i < length) row[first + i] = before + items[i];
    }
    before += total;
    __syncthreads();
  }
}

}  // namespace

void scan_rows(int* counts, int64_t rows, int64_t length, CudaRuntime& runtime) {
  launch(scan_row, {rows, kThreads}, runtime, counts, length);
}

}  // namespace layerzoo
