// Softmax attention within patches of a packed batch, for half types and heads of 16 or 18.
//
// `order` lists each cloud's rows, and is cut into patches of K places. A cloud's last patch
// borrows the keys just before it, so that it has K too. With `coords`, queries and keys are
// rotated first. There are CUDA kernels only: elsewhere torch's attention is as fast.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

struct PatchAttention {
  DType dtype;
  int rows;         // P
  int heads;        // H
  int channels;     // D
  int clouds;       // B
  int patch_size;   // K
  const void* qkv;  // (P, 3, H, D), aligned to 16 bytes like all arrays of its type
  Indices order;    // (P,)
  Indices offsets;  // (B + 1,), or null for one cloud
  Indices coords;   // (P, 3), or null; only for D = 18
  float turns[3];   // of each rotated pair, for a step of one cell
};

struct PatchAttentionResult {
  void* attended;   // (P, H, D)
  float* log_sums;  // (H, P) by place in the order: log2 of the softmax's denominator
};

struct PatchAttentionUpstream {
  const void* grad;
  const void* attended;
  const float* log_sums;
};

void patch_attention(const PatchAttention& op, PatchAttentionResult result, CudaRuntime& runtime);
void patch_attention_backward(const PatchAttention& op, PatchAttentionUpstream upstream,
                              void* grad_qkv, CudaRuntime& runtime);

}  // namespace layerzoo
