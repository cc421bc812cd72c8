// A thread has one entry, and pushes its row onto a chain with an atomic exchange. Chains that must
// ascend are read off a stable sort of the entries instead.
#include <bit>

#include "common/rows.cuh"
#include "neighbor_table/neighbor_table.h"
#include "primitives/sort.cuh"

namespace layerzoo {
namespace {

__global__ void flatten_entries(const Flattening flattening, int64_t entries) {
  if (global_thread() < entries) flattening.write(global_thread());
}

// An entry's row, and its place in the reverse table: past the end for an empty slot.
struct Link {
  int row;
  int64_t head;

  __device__ Link(const Entries& table, int64_t entry) {
    const RowPack at = row_pack(entry, table.rows, table.slots);
    const int64_t source = checked_index(table.index[entry], table.sources);
    row = at.row;
    head = source < 0 ? table.sources * table.slots : source * table.slots + at.pack;
  }
};

__global__ void push_rows(const Transposition job) {
  const int64_t entry = global_thread(), entries = job.table.rows * job.table.slots;
  if (entry >= entries) return;
  const Link link(job.table, entry);
  const bool is_filled = link.head < job.table.sources * job.table.slots;
  if (!job.links) {
    if (is_filled) job.reverse[link.head] = link.row;
    return;
  }
  const int next = is_filled ? atomicExch(job.reverse + link.head, link.row) : -1;
  job.links[entry] = next;
  if (next >= 0 && job.links[entries] < 0) job.links[entries] = 0;
}

__global__ void key_by_head(const Entries table, uint64_t* keys, int* entries) {
  const int64_t entry = global_thread();
  if (entry >= table.rows * table.slots) return;
  keys[entry] = Link(table, entry).head;
  entries[entry] = entry;
}

__global__ void link_sorted(const Transposition job, const int* sorted) {
  const int64_t place = global_thread(), entries = job.table.rows * job.table.slots;
  if (place >= entries) return;
  const Link link(job.table, sorted[place]);
  int next = -1;
  if (link.head < job.table.sources * job.table.slots) {
    if (place == 0 || Link(job.table, sorted[place - 1]).head != link.head) {
      job.reverse[link.head] = link.row;
    }
    if (place + 1 < entries) {
      if (const Link after(job.table, sorted[place + 1]); after.head == link.head) next = after.row;
    }
  }
  job.links[sorted[place]] = next;
  if (next >= 0 && job.links[entries] < 0) job.links[entries] = 0;
}

void mark_empty(int* entries, int64_t count, CudaRuntime& runtime) {
  if (count > 0) check_cuda(cudaMemsetAsync(entries, -1, count * sizeof(int), runtime.stream()));
}

}  // namespace

void flatten_table(const Flattening& flattening, CudaRuntime& runtime) {
  const int64_t entries = flattening.clouds * flattening.entries_per_cloud;
  launch(flatten_entries, thread_per_item(entries), runtime, flattening, entries);
}

void transpose_table(const Transposition& job, CudaRuntime& runtime) {
  const int64_t entries = job.table.rows * job.table.slots;
  const int64_t heads = job.table.sources * job.table.slots;
  const Grid grid = thread_per_item(entries);
  mark_empty(job.reverse, heads, runtime);
  if (job.links) mark_empty(job.links + entries, 1, runtime);
  if (!job.links || !job.ascending) return launch(push_rows, grid, runtime, job);

  if (entries > INT32_MAX) {
    throw std::invalid_argument(
        "expected a table of fewer than 2^31 entries in deterministic mode");
  }
  uint64_t* keys = runtime.scratch<uint64_t>(2 * entries);
  int* numbers = runtime.scratch<int>(2 * entries);
  launch(key_by_head, grid, runtime, job.table, keys, numbers);
  const int* sorted = sort_rows(keys, numbers, entries, std::bit_width<uint64_t>(heads), runtime);
  launch(link_sorted, grid, runtime, job, sorted);
}

}  // namespace layerzoo
