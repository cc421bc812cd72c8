// Threads share out the rows. Each works on a copy of its row with a spare entry in front, which
// empty slots read or write, so that the inner loops have no branch.
#include <algorithm>
#include <vector>

#include "neighbor_fill/neighbor_fill.h"

namespace layerzoo {
namespace {

// Calls body(neighbors) with a checked copy of the table, 32 bits wide where that holds N.
template <typename Body>
void with_checked_neighbors(const Fill& fill, CpuRuntime& runtime, const Body& body) {
  const auto run = [&]<typename Index>() {
    Index* neighbors = runtime.scratch<Index>(fill.clouds * fill.slots);
    runtime.parallel_for(fill.clouds * fill.slots, grain_for(1), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) neighbors[i] = fill.checked(fill.neighbors[i]);
    });
    body(neighbors);
  };
  fill.points < INT32_MAX ? run.template operator()<int32_t>() : run.template operator()<int64_t>();
}

template <typename T, typename Index>
void fill_rows(const Fill& fill, const Index* table, int64_t begin, int64_t end) {
  const int64_t slots = fill.slots;
  std::vector<T> padded(fill.points + 1);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t cloud = i / fill.rows(), row = i % fill.rows();
    std::copy_n(fill.row_of<const T>(fill.inputs, cloud, row, fill.points), fill.points,
                padded.begin() + 1);
    const T* __restrict values = padded.data();
    const Index* __restrict neighbors = table + cloud * slots;
    T* __restrict filled = fill.row_of<T>(fill.outputs, cloud, row, slots);
#pragma GCC unroll 4
    for (int64_t slot = 0; slot < slots; ++slot) filled[slot] = values[neighbors[slot]];
  }
}

template <typename T, typename Index>
void sum_rows(const Fill& fill, const Index* table, int64_t begin, int64_t end) {
  const int64_t slots = fill.slots;
  std::vector<Wide<T>> padded;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t cloud = i / fill.rows(), row = i % fill.rows();
    padded.assign(fill.points + 1, 0);
    Wide<T>* __restrict sums = padded.data();
    const Index* __restrict neighbors = table + cloud * slots;
    const T* __restrict grad = fill.row_of<const T>(fill.inputs, cloud, row, slots);
#pragma GCC unroll 4
    for (int64_t slot = 0; slot < slots; ++slot) sums[neighbors[slot]] += grad[slot];
    std::copy_n(sums + 1, fill.points, fill.row_of<T>(fill.outputs, cloud, row, fill.points));
  }
}

template <typename Body>
void for_rows(const Fill& fill, CpuRuntime& runtime, const Body& body) {
  runtime.parallel_for(fill.clouds * fill.rows(), grain_for(fill.slots + fill.points), body);
}

}  // namespace

void neighbor_fill(const Fill& fill, CpuRuntime& runtime) {
  with_checked_neighbors(fill, runtime, [&](const auto* neighbors) {
    dispatch_bits(fill.dtype, [&]<typename T>() {
      for_rows(fill, runtime,
               [&](int64_t begin, int64_t end) { fill_rows<T>(fill, neighbors, begin, end); });
    });
  });
}

void neighbor_fill_backward(const Fill& fill, const SortedSlots&, CpuRuntime& runtime) {
  with_checked_neighbors(fill, runtime, [&](const auto* neighbors) {
    dispatch(fill.dtype, [&]<typename T>() {
      for_rows(fill, runtime,
               [&](int64_t begin, int64_t end) { sum_rows<T>(fill, neighbors, begin, end); });
    });
  });
}

}  // namespace layerzoo
