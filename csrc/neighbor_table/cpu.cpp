#include <algorithm>

#include "neighbor_table/neighbor_table.h"

namespace layerzoo {

void flatten_table(const Flattening& flattening, CpuRuntime& runtime) {
  const int64_t entries = flattening.clouds * flattening.entries_per_cloud;
  runtime.parallel_for(entries, grain_for(4), [&](int64_t begin, int64_t end) {
    for (int64_t entry = begin; entry < end; ++entry) flattening.write(entry);
  });
}

void transpose_table(const Transposition& transposition, CpuRuntime&) {
  const auto [rows, slots, sources, index] = transposition.table;
  int* links = transposition.links;
  std::fill_n(transposition.reverse, sources * slots, -1);
  if (links) std::fill_n(links, rows * slots + 1, -1);
  for (int64_t row = rows; row-- > 0;) {
    for (int64_t slot = 0; slot < slots; ++slot) {
      const int64_t source = checked_index(index[row * slots + slot], sources);
      if (source < 0) continue;
      int& first = transposition.reverse[source * slots + slot];
      if (links && first >= 0) {
        links[row * slots + slot] = first;
        links[rows * slots] = 0;
      }
      first = row;
    }
  }
}

}  // namespace layerzoo
