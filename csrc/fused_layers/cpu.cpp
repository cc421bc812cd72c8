#include <numeric>

#include "fused_layers/edges.h"
#include "fused_layers/offset_max.h"
#include "fused_layers/pool.h"
#include "fused_layers/rows.h"
#include "norm_steps/sweep_cpu.h"

namespace layerzoo::batch_norm {

// A counting sort for each cloud, which is stable without `order`.
ReversedGraph reverse(const Edges& y, const int64_t*, CpuRuntime& runtime) {
  const int64_t edges = y.points * y.slots;
  uint64_t* ends = runtime.scratch<uint64_t>(y.clouds * y.points);
  Reader* readers = runtime.scratch<Reader>(y.clouds * edges);
  runtime.parallel_for(y.clouds, grain_for(4 * edges), [&](int64_t begin, int64_t end) {
    for (int64_t cloud = begin; cloud < end; ++cloud) {
      uint64_t* cursor = ends + cloud * y.points;
      std::fill_n(cursor, y.points, 0);
      for (int64_t edge = cloud * edges; edge < (cloud + 1) * edges; ++edge) {
        if (const int64_t j = checked_index(y.index[edge], y.points); j >= 0) ++cursor[j];
      }
      std::exclusive_scan(cursor, cursor + y.points, cursor, uint64_t{0});
      for (int32_t point = 0; point < y.points; ++point) {
        for (int32_t slot = 0; slot < y.slots; ++slot) {
          const int64_t j = y.index[cloud * edges + point * y.slots + slot];
          if (j >= 0) readers[cloud * edges + cursor[j]++] = {point, slot};
        }
      }
    }
  });
  return {ends, readers};
}

template struct RowSteps<CpuRuntime>;
template struct PoolSteps<CpuRuntime>;
template struct EdgeSteps<CpuRuntime>;
template struct OffsetMax<CpuRuntime>;

}  // namespace layerzoo::batch_norm
