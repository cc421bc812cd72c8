// floor(point / size), less the least such cell among the finite points of the same cloud.
//
// There are CUDA kernels only. A card waits for these cells with nothing else to do, and torch's
// ops take fifteen launches to make them.
#pragma once

#include "common/clouds.h"
#include "common/runtime.h"

namespace layerzoo {

struct CellsFromZero {
  Clouds clouds;
  float size;
  const float* points;  // (P, 3)
  float* cells;         // (P, 3); not finite where the point isn't
};

void cells_from_zero(const CellsFromZero& job, CudaRuntime& runtime);

}  // namespace layerzoo
