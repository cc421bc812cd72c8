// gather_neighbors copies rows of channel-last features:
//
//   gathered[b, s, :] = features[b, index[b, s], :], or 0 where index[b, s] is -1
//
// Features are (B, N, C), index is (B, S) and the result is (B, S, C). Its gradient is a scatter.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct Gather {
  int64_t clouds;     // B
  int64_t points;     // N
  int64_t slots;      // S
  int64_t row_bytes;  // of C channels; even
  const void* features;
  Indices index;
  void* gathered;
};

void gather_neighbors(const Gather& gather, CpuRuntime& runtime);
void gather_neighbors(const Gather& gather, CudaRuntime& runtime);

}  // namespace layerzoo
