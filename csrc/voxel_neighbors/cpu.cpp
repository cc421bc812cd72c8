#include "voxel_neighbors/voxel_neighbors.h"

namespace layerzoo {

void voxel_neighbors(const VoxelSearch& search, CpuRuntime& runtime) {
  for (int64_t entry = 0; entry <= search.clouds.count; ++entry) {
    search.clouds.check(entry, true);
    search.query_clouds.check(entry, true);
  }
  const int64_t buckets = RowSet::buckets_for(search.clouds.rows);
  const RowSet set = {runtime.scratch<int>(buckets), static_cast<uint32_t>(buckets - 1)};
  std::fill_n(set.buckets, buckets, -1);
  for (int64_t row = 0; row < search.clouds.rows; ++row) insert_row(search, set, row);

  const auto walk_rows = [&](int64_t begin, int64_t end) {
    int* entry = search.index + begin * search.slots;
    for (int64_t row = begin; row < end; ++row) {
      const Site site = Site::of(search, search.query, search.query_clouds, row);
      walk_window(search, set, site, site.begin < site.end, [&](int found) { *entry++ = found; });
    }
  };
  runtime.parallel_for(search.query_clouds.rows, grain_for(20 * search.slots), walk_rows);
}

}  // namespace layerzoo
