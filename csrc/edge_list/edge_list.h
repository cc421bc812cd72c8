// Between the searches and graph libraries, which number each row's cloud in a sorted batch vector
// and want edges between rows. Sizes that depend on the data are results, for the caller to read.
#pragma once

#include <functional>

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct BatchVector {
  Indices batch;  // (rows,)
  int64_t rows, clouds;
  // (clouds + 2,): the first row of each cloud and of the one after them. Then the number of clouds
  // that the vector names, or -1 if it is negative or not sorted.
  int64_t* summary;

  LZ_INLINE bool is_out_of_order(int64_t row) const {
    return batch[row] < (row > 0 ? batch[row - 1] : 0);
  }
  LZ_INLINE int64_t named_clouds() const { return rows > 0 ? batch[rows - 1] + 1 : 0; }

  LZ_INLINE int64_t first_row(int64_t cloud) const {
    int64_t low = 0;
    for (int64_t high = rows; low < high;) {
      const int64_t middle = (low + high) / 2;
      batch[middle] < cloud ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

// The filled slots of a search's result, in order.
struct EdgeList {
  const int64_t* index;  // (M, K), local to each cloud
  int64_t slots, k;      // M * K, and K
  Indices batch;         // (M,); null for a single cloud
  Indices offsets;       // (clouds,): the first row of each searched cloud
  int64_t clouds;
  bool neighbors_first;
  int64_t* edges;  // room for 2 * slots; starts with the (2, count) list
  int64_t* count;

  LZ_INLINE void write(int64_t slot, int64_t edge, int64_t total) const {
    const int64_t query = slot / k, cloud = batch ? checked_index(batch[query], clouds) : -1;
    edges[edge + (neighbors_first ? total : 0)] = query;
    edges[edge + (neighbors_first ? 0 : total)] = index[slot] + (cloud < 0 ? 0 : offsets[cloud]);
  }
};

void summarize(const BatchVector& vector, CpuRuntime& runtime);
void summarize(const BatchVector& vector, CudaRuntime& runtime);
void list_edges(const EdgeList& list, CpuRuntime& runtime);
void list_edges(const EdgeList& list, CudaRuntime& runtime);

// In place of `edges` and `count`, asks for room for exactly (2, count). On a GPU it waits for
// that.
using AllocateEdges = std::function<int64_t*(int64_t count)>;
void list_edges(EdgeList list, const AllocateEdges& allocate, CpuRuntime& runtime);
void list_edges(EdgeList list, const AllocateEdges& allocate, CudaRuntime& runtime);

}  // namespace layerzoo
