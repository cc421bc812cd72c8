// Both gradients of y = x · weightᵀ under a norm, in one pass over x.
//
// Apart, they write the gradient of y and read it twice, which takes a GPU longer than computing y
// again. Here it never leaves shared memory.
#pragma once

#include "fused_layers/fused_layers.h"

namespace layerzoo::eager_layers {

struct UnitGradient {
  DType dtype;
  int64_t rows, in, out;
  int64_t group_size;  // of the max that follows the activation, or 1 without one
  const void *x, *weight;
  batch_norm::Norm norm;
  batch_norm::NormSums batch_sums;
  const void* grad;  // (rows / group_size, out), as are `best` and `slot` for a max
  const void* best;
  const int16_t* slot;
  void* of_x;
  float* of_weight;
  // If it has a mean, it and its activation come between x and the weight. `of_x` is then the
  // gradient of the activated rows, and the kernel also takes the norm's sums of it.
  batch_norm::Norm before;
  batch_norm::NormSums of_before;
};

// There are kernels for half types, from 32, 64 or 128 channels to as many or twice as many.
bool has_unit_gradient(const UnitGradient& sizes);
void unit_gradient(const UnitGradient& gradient, CudaRuntime& runtime);

}  // namespace layerzoo::eager_layers
