// CUB is slow to compile, so it has a file to itself.
#include <cub/device/device_radix_sort.cuh>

#include "common/cuda.cuh"
#include "primitives/sort.cuh"

namespace layerzoo {

const int* sort_rows(uint64_t* keys, int* rows, int count, int bits, CudaRuntime& runtime) {
  cub::DoubleBuffer<uint64_t> key_halves(keys, keys + count);
  cub::DoubleBuffer<int> row_halves(rows, rows + count);
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, key_halves, row_halves, count, 0,
                                               bits, runtime.stream()));
  };
  sort(nullptr);  // only sets `bytes`
  sort(runtime.scratch<char>(bytes));
  return row_halves.Current();
}

void sort_rows_into(int* sorted, uint64_t* keys, const int* rows, int count, int bits,
                    CudaRuntime& runtime) {
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, keys + count, rows, sorted,
                                               count, 0, bits, runtime.stream()));
  };
  sort(nullptr);
  sort(runtime.scratch<char>(bytes));
}

}  // namespace layerzoo
