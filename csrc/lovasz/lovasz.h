// The Lovász extension of the Jaccard loss (Berman et al. 2018), averaged over the classes present.
//
// For a class, rows are ranked by falling error |is the target - probability|, equal ones by row.
// The loss weighs each error by how much the Jaccard loss grows with it, so it is piecewise linear,
// and `slopes` is its gradient. There are CUDA kernels only: on a CPU, the sort is all the work.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

struct Lovasz {
  int rows;                    // R
  int classes;                 // C
  const float* probabilities;  // (R, C), between 0 and 1 or NaN
  Indices target;              // (R,)
  int64_t ignore_index;
  float* loss;
  float* slopes;  // (R, C)
};

void lovasz(const Lovasz& op, CudaRuntime& runtime);

}  // namespace layerzoo
