// Each warp takes a span of the slots twice: to count its edges, and to write them behind those of
// the warps before it.
#include <numeric>

#include "common/mailbox.cuh"
#include "edge_list/edge_list.h"

namespace layerzoo {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kMostBlocks = 512;

// A thread per row and per cloud. The last entry starts at 0, and -1 is the unsigned maximum.
__global__ void summarize_rows(const BatchVector vector) {
  const int64_t i = global_thread();
  auto* named = reinterpret_cast<unsigned long long*>(vector.summary + vector.clouds + 1);
  if (i <= vector.clouds) vector.summary[i] = vector.first_row(i);
  if (i == 0) atomicMax(named, static_cast<unsigned long long>(vector.named_clouds()));
  if (i < vector.rows && vector.is_out_of_order(i)) atomicMax(named, ~0ull);
}

// Calls visit(slot, lanes that are on an edge) in all lanes, 32 slots at a time.
template <typename Visit>
__device__ void for_own_slots(const EdgeList& list, int64_t span, const Visit& visit) {
  const int64_t begin = global_thread() / kWarp * span, end = min(begin + span, list.slots);
#pragma unroll 4
  for (int64_t first = begin; first < end; first += kWarp) {
    const int64_t slot = first + threadIdx.x % kWarp;
    visit(slot, __ballot_sync(kAllLanes, slot < end && __ldg(list.index + slot) >= 0));
  }
}

__global__ void count_edges(const EdgeList list, int64_t span, int64_t* counts,
                            int64_t* block_counts) {
  int64_t count = 0;
  for_own_slots(list, span, [&](int64_t, unsigned lanes) { count += __popc(lanes); });
  if (threadIdx.x % kWarp == 0) counts[global_thread() / kWarp] = count;
  if (block_counts == nullptr) return;
  count = block_sum(threadIdx.x % kWarp == 0 ? count : 0);
  if (threadIdx.x == 0) block_counts[blockIdx.x] = count;
}

__global__ void write_edges(const EdgeList list, int64_t span, const int64_t* counts) {
  const int first_warp = blockIdx.x * kWarps, lane = threadIdx.x % kWarp;
  int64_t total = 0, edge = 0;
  for (int warp = threadIdx.x; warp < gridDim.x * kWarps; warp += kThreads) {
    total += counts[warp];
    if (warp < first_warp) edge += counts[warp];
  }
  total = block_sum(total);
  edge = block_sum(edge);
  edge += warp_sum(lane < threadIdx.x / kWarp ? counts[first_warp + lane] : 0);
  if (global_thread() == 0 && list.count) *list.count = total;
  for_own_slots(list, span, [&](int64_t slot, unsigned lanes) {
    if (lanes >> lane & 1) list.write(slot, edge + __popc(lanes & ((1u << lane) - 1)), total);
    edge += __popc(lanes);
  });
}

}  // namespace

void summarize(const BatchVector& vector, CudaRuntime& runtime) {
  clear(vector.summary + vector.clouds + 1, sizeof(int64_t), runtime);
  launch(summarize_rows, thread_per_item(std::max(vector.rows, vector.clouds + 1)), runtime,
         vector);
}

void list_edges(EdgeList list, const AllocateEdges& allocate, CudaRuntime& runtime) {
  const int64_t blocks = std::clamp<int64_t>(ceil_div(list.slots, kThreads), 1, kMostBlocks);
  const int64_t span = round_up(ceil_div(list.slots, blocks * kWarps), kWarp);
  auto* counts = runtime.scratch<int64_t>(blocks * kWarps);
  int64_t* block_counts = allocate ? mailbox(blocks) : nullptr;
  launch(count_edges, {blocks, kThreads}, runtime, list, span, counts, block_counts);
  if (allocate) {
    wait_for(runtime);
    list.edges = allocate(std::accumulate(block_counts, block_counts + blocks, int64_t{0}));
  }
  launch(write_edges, {blocks, kThreads}, runtime, list, span, counts);
}

void list_edges(const EdgeList& list, CudaRuntime& runtime) { list_edges(list, nullptr, runtime); }

}  // namespace layerzoo
