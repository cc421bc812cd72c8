// Linear maps of many rows in a half type, with float32 parameters and gradients.
//
// cuBLAS plans anew for every number of rows, which takes the host longer than the product takes
// the card, and a scene network meets new numbers at each step. These need no plan, cast the
// weights on their way, and take the bias, GELU and a residual along. There are CUDA kernels only.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

// rows (R, C) times a weight (N, C), or (C, N) if `transposed`, plus a bias.
struct Factors {
  const void* rows;  // aligned to 16 bytes, like all arrays of rows
  const float* weight;
  const float* bias;  // (N,), or null
  bool transposed;
};

struct Sizing {
  DType dtype;                 // float16 or bfloat16
  int rows;                    // R
  int channels, out_channels;  // C and N, above 0
};

// out = residual + scale * activation(product)
struct Linear {
  Factors factors;
  bool has_gelu;
  const void* residual;  // (R, N) with N a multiple of 4, or null
  const void* scale;     // (R,), or null for ones; only with a residual
  void* out;
};

// activated = scale * GELU(hidden), and grad_hidden = scale * GELU'(hidden) * upstream, from two
// products.
struct GeluGradient {
  Factors hidden, upstream;
  const void* scale;  // (R,), or null for ones
  void *activated, *grad_hidden;
};

// Sums in a fixed order, so results repeat.
struct ParameterGradient {
  const void *rows, *grads;  // (R, C) and (R, N)
  const void* scale;         // (R,), or null: weighs the rows for the bias alone
  float *weight, *bias;      // (N, C) and (N,)
};

void linear(const Sizing& sizing, const Linear& job, CudaRuntime& runtime);
void differentiate(const Sizing& sizing, const GeluGradient& job, CudaRuntime& runtime);
void differentiate(const Sizing& sizing, const ParameterGradient& job, CudaRuntime& runtime);

}  // namespace layerzoo
