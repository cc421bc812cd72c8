// A warp takes 32 rows, and up to 32 of their slots at a time. It counts each slot's filled
// entries, and after a scan of those counts it writes them out side by side.
#include "common/cuda.cuh"
#include "neighbor_table/neighbor_table.h"
#include "primitives/scan.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 256;

// `counts` is (K, warps).
template <bool kWrites>
__global__ void __launch_bounds__(kThreads)
    visit_entries(const Entries table, int* counts, int64_t warps, Pair* pairs) {
  __shared__ int staged[kThreads][kWarp + 1];
  const int lane = threadIdx.x % kWarp;
  const int64_t warp = global_thread() / kWarp, first = warp * kWarp;
  if (warp >= warps) return;
  for (int64_t group = 0; group < table.slots; group += kWarp) {
    const int slots = min(table.slots - group, int64_t{kWarp});
    int filled = 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      const bool exists = lane < slots && first + i < table.rows;
      const int source = exists ? table.index[(first + i) * table.slots + group + lane] : -1;
      filled += source >= 0;
      if constexpr (kWrites) staged[threadIdx.x - lane + i][lane] = source;
    }
    int* count = counts + (group + lane) * warps + warp;
    if constexpr (kWrites) {
      const int before = lane < slots ? *count : 0;
      if (lane < slots && warp == warps - 1) {
        pairs[(group + lane) * (table.rows + 1)] = {before + filled, 0};
      }
      __syncwarp();
      for (int slot = 0; slot < slots; ++slot) {
        const int source = staged[threadIdx.x][slot];
        const unsigned writers = __ballot_sync(kAllLanes, source >= 0);
        const int place = __shfl_sync(kAllLanes, before, slot) + __popc(writers << (31 - lane));
        if (source >= 0)
          pairs[(group + slot) * (table.rows + 1) + place] = {source, int(first + lane)};
      }
      __syncwarp();
    } else if (lane < slots) {
      *count = filled;
    }
  }
}

}  // namespace

void list_pairs(const Entries& table, Pair* pairs, CudaRuntime& runtime) {
  const int64_t warps = table.rows / kWarp + 1;
  int* counts = runtime.scratch<int>(table.slots * warps);
  const Grid grid = thread_per_item(warps * kWarp, kThreads);
  launch(visit_entries<false>, grid, runtime, table, counts, warps, pairs);
  scan_rows(counts, table.slots, warps, runtime);
  launch(visit_entries<true>, grid, runtime, table, counts, warps, pairs);
}

}  // namespace layerzoo
