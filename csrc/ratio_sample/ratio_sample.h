// Farthest point sampling as graph libraries want it: a share of each cloud, and no empty slots.
#pragma once

#include "farthest_point_sample/farthest_point_sample.h"

namespace layerzoo {

// Puts its cloud's first row in each slot that the sampling left at -1.
void fill_empty_slots(const Sampling& sampling, CpuRuntime& runtime);
void fill_empty_slots(const Sampling& sampling, CudaRuntime& runtime);

}  // namespace layerzoo
