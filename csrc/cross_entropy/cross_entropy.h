// Cross entropy of (R, C) logits with class weights w, label smoothing e and a focal exponent g.
// For a row with target t and probabilities p:
//
//   loss = (1 - p[t])^g * ((1 - e) * w[t] * -log p[t] + e / C * sum over c of w[c] * -log p[c])
//
// The mean divides by the sum of w[t] over the rows that aren't ignored.
#pragma once

#include "common/reduction.h"

namespace layerzoo {

struct CrossEntropy {
  DType dtype;
  int64_t rows;     // R
  int64_t classes;  // C
  const void* logits;
  Indices target;      // (R,)
  const void* weight;  // (C,) of the wide type, or null for ones
  int64_t ignore_index;
  double label_smoothing;
  double focal_gamma;
  Reduction reduction;
};

// All of the wide type. `value` and `grad` are one number, or R for Reduction::kNone.
struct CrossEntropyResult {
  void* value;
  void* total_weight;
};

struct CrossEntropyUpstream {
  const void* grad;
  const void* total_weight;
};

void cross_entropy(const CrossEntropy& loss, CrossEntropyResult result, CpuRuntime& runtime);
void cross_entropy(const CrossEntropy& loss, CrossEntropyResult result, CudaRuntime& runtime);
void cross_entropy_backward(const CrossEntropy& loss, CrossEntropyUpstream upstream,
                            void* grad_logits, CpuRuntime& runtime);
void cross_entropy_backward(const CrossEntropy& loss, CrossEntropyUpstream upstream,
                            void* grad_logits, CudaRuntime& runtime);

}  // namespace layerzoo
