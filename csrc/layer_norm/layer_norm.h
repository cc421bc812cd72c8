// LayerNorm over (R, C) rows, with the sums of a transformer block folded in:
//
//   sum = input + scale * branch
//   result = LayerNorm(sum) * weight + bias + residual
//
// Rows keep their type, so half types stay half. There are CUDA kernels only.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

constexpr int kWidestLayerNorm = 512;

// Rows are of `dtype`, which isn't float64. All arrays but `scale` are aligned to 16 bytes.
struct LayerNorm {
  DType dtype;
  int64_t rows;         // R
  int channels;         // C: a multiple of 4, up to kWidestLayerNorm
  const void* input;    // for the backward pass, `sum`
  const void* scale;    // (R,) of `dtype`, or null for ones
  const float* weight;  // (C,)
  float eps;
};

struct LayerNormForward {
  const float* bias;
  const void* branch;    // may be null, and `sum` then is
  const void* residual;  // may be null
  void* sum;
  void* result;
};

struct LayerNormBackward {
  const void* grad_result;
  const void* grad_sum;  // may be null
  void* grad_input;
  void* grad_branch;  // null without a scale, where it equals grad_input
  float* grad_weight;
  float* grad_bias;
};

void layer_norm(const LayerNorm& norm, const LayerNormForward& pass, CudaRuntime& runtime);
void layer_norm_backward(const LayerNorm& norm, const LayerNormBackward& pass,
                         CudaRuntime& runtime);

}  // namespace layerzoo
