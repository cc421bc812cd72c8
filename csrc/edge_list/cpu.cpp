#include <algorithm>

#include "edge_list/edge_list.h"

namespace layerzoo {

void summarize(const BatchVector& vector, CpuRuntime&) {
  for (int64_t cloud = 0; cloud <= vector.clouds; ++cloud) {
    vector.summary[cloud] = vector.first_row(cloud);
  }
  bool is_sorted = true;
  for (int64_t row = 0; row < vector.rows; ++row) is_sorted &= !vector.is_out_of_order(row);
  vector.summary[vector.clouds + 1] = is_sorted ? vector.named_clouds() : -1;
}

void list_edges(EdgeList list, const AllocateEdges& allocate, CpuRuntime&) {
  const int64_t total =
      std::count_if(list.index, list.index + list.slots, [](int64_t index) { return index >= 0; });
  list.edges = allocate(total);
  for (int64_t slot = 0, edge = 0; slot < list.slots; ++slot) {
    if (list.index[slot] >= 0) list.write(slot, edge++, total);
  }
}

void list_edges(const EdgeList& list, CpuRuntime& runtime) {
  const auto use_the_room = [&](int64_t count) {
    *list.count = count;
    return list.edges;
  };
  list_edges(list, use_the_room, runtime);
}

}  // namespace layerzoo
