#include "voxel_neighbors/voxel_neighbors.h"

namespace layerzoo {

void voxel_neighbors(const VoxelSearch& search, CpuRuntime& runtime) {
  for (int64_t entry = 0; entry <= search.clouds.count; ++entry) {
    search.clouds.check(entry, true);
    search.query_clouds.check(entry, true);
  }
  const int64_t size = Blocks::size_for(search.clouds.rows);
  int* memory = runtime.scratch<int>(size);
  std::fill_n(memory, size, -1);
  const Blocks filed(memory, search.clouds.rows);
  for (int64_t row = 0; row < search.clouds.rows; ++row) filed.insert(search, row);

  const auto walk_rows = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::fill_n(search.index + row * search.slots, search.slots, -1);
      find_neighbors(search, filed, row);
    }
  };
  runtime.parallel_for(search.query_clouds.rows, grain_for(20 * search.slots), walk_rows);
}

}  // namespace layerzoo
