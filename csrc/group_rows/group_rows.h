// group_rows turns an unsorted index into segments, by a counting sort: the rows whose index is g
// are order[offsets[g]] up to order[offsets[g + 1]]. Those of -1 come before offsets[0].
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct Grouping {
  Indices index;  // (P,)
  int64_t rows;   // P
  int64_t groups;
  int64_t* offsets;  // (groups + 1,)
  int64_t* order;    // (P,)

  // Bin 0 holds the rows that are left out.
  LZ_INLINE int64_t bins() const { return groups + 1; }
  LZ_INLINE int64_t bin(int64_t row) const { return checked_index(index[row], groups) + 1; }
};

// A group's rows ascend on the CPU, and come in any order on a GPU.
void group_rows(const Grouping& grouping, CpuRuntime& runtime);
void group_rows(const Grouping& grouping, CudaRuntime& runtime);

}  // namespace layerzoo
