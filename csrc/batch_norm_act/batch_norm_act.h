// activation(BatchNorm(x) + residual) over stored rows, in the steps of norm_steps/norm.h.
#pragma once

#include "norm_steps/norm.h"

namespace layerzoo::batch_norm {

struct ActivatedRows {
  DType dtype;
  int64_t rows, channels;  // P, C
  const void* x;           // (P, C)
  const void* residual;    // (P, C), or null
  // (P,), or null for all: the rows that shape the moments. The others are normalised all the same,
  // and while their own gradient is 0 they affect no other, even if they hold NaN.
  const bool* counted;
  bool is_gelu;  // or else a leaky ReLU of Norm::slope
};

template <typename Runtime>
struct ActivationSteps {
  static void moments(const ActivatedRows& y, const Moments& moments, Runtime& runtime);
  static void apply(const ActivatedRows& y, const Norm& norm, void* result, Runtime& runtime);
  // `gated` (P, C), if not null, gets the gradient before the activation. A leaky ReLU's result has
  // the sign of its input, so here that result stands in for its `residual`, which need not be
  // kept.
  static void sums(const ActivatedRows& y, const Norm& norm, const void* grad, void* gated,
                   const NormSums& sums, Runtime& runtime);
  // For rows with no residual; those with one pass `gated` and no activation.
  static void backward(const ActivatedRows& y, const Norm& norm, const void* grad,
                       const NormSums& sums, void* grad_x, Runtime& runtime);
};

}  // namespace layerzoo::batch_norm
