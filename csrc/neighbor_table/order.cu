// A row's key has a bit for each filled slot. The rarest slots take the highest bits, and the key
// is read as a Gray code, so that neighbours in the order differ in few slots. On a car's LiDAR,
// tiles of 128 rows then fill 4.4 of 27 slots, against 17.7 in Z-order and 3.0 for single rows.
#include "common/cuda.cuh"
#include "neighbor_table/neighbor_table.h"
#include "primitives/sort.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 512;
constexpr int kSamplesPerWarp = 16;

// A lane has one slot. Every block ranks the slots by the same sample of rows.
__global__ void __launch_bounds__(kThreads)
    key_rows(const Entries table, uint64_t* keys, int* rows) {
  __shared__ int filled[kWarp], slot_by_rank[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, slots = table.slots;
  if (warp == 0) filled[lane] = 0;
  __syncthreads();
  int count = 0;
#pragma unroll
  for (int i = 0; i < kSamplesPerWarp; ++i) {
    // Steps of the golden ratio fall in with no period of a scanner.
    const int64_t row = __umulhi((warp * kSamplesPerWarp + i) * 0x9e3779b9u, table.rows);
    count += lane < slots && table.index[row * slots + lane] >= 0;
  }
  atomicAdd(filled + lane, count);
  __syncthreads();
  if (warp == 0) {
    int rank = 0;
    for (int other = 0; other < kWarp; ++other) {
      rank += filled[other] > filled[lane] || (filled[other] == filled[lane] && other < lane);
    }
    slot_by_rank[rank] = lane;
  }
  __syncthreads();

  const int slot = slot_by_rank[lane];
  const int64_t first = global_thread() - lane;
  int entries[kWarp];
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    entries[i] =
        lane < slots && first + i < table.rows ? table.index[(first + i) * slots + slot] : -1;
  }
  uint32_t key = 0;
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    const uint32_t mask = __ballot_sync(kAllLanes, entries[i] >= 0);
    if (i == lane) key = mask;
  }
  for (int shift = 1; shift < kWarp; shift *= 2) key ^= key >> shift;
  if (first + lane < table.rows) {
    keys[first + lane] = ~key;  // the fullest tiles start first, so that none is left to run alone
    rows[first + lane] = first + lane;
  }
}

}  // namespace

void order_rows(const Entries& table, int* order, CudaRuntime& runtime) {
  if (table.rows == 0) return;
  uint64_t* keys = runtime.scratch<uint64_t>(2 * table.rows);
  int* rows = runtime.scratch<int>(table.rows);
  launch(key_rows, thread_per_item(table.rows, kThreads), runtime, table, keys, rows);
  sort_rows_into(order, keys, rows, table.rows, table.slots, runtime);
}

}  // namespace layerzoo
