// A search's result as pointnet2_ops and the chamfer extension give it: int32 indices in which an
// empty slot is 0 or, with `repeat_first`, its row's first hit.
#pragma once

#include <cmath>

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

struct Narrowing {
  DType dtype;  // float32 or float64
  int64_t slots, k;
  bool repeat_first;
  const int64_t* index;
  int32_t* narrow;
  void* rooted;  // squared distances to replace with their roots, or null

  LZ_INLINE void write(int64_t slot) const {
    const int64_t own = index[slot];
    const int64_t chosen = own < 0 && repeat_first ? index[slot - slot % k] : own;
    narrow[slot] = chosen < 0 ? 0 : static_cast<int32_t>(chosen);
    if (!rooted) return;
    const auto take_root = [slot](auto* values) { values[slot] = std::sqrt(values[slot]); };
    dtype == DType::kFloat64 ? take_root(static_cast<double*>(rooted))
                             : take_root(static_cast<float*>(rooted));
  }
};

void narrow_neighbors(const Narrowing& narrowing, CpuRuntime& runtime);
void narrow_neighbors(const Narrowing& narrowing, CudaRuntime& runtime);

}  // namespace layerzoo
