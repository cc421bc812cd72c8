// The quadratic loss of `count` values, scale * (input - target)², and its gradient in the input.
#pragma once

#include "common/reduction.h"

namespace layerzoo {

struct QuadraticLoss {
  DType dtype;
  int64_t count;
  const void* input;
  const void* target;  // null for zeros
  double scale;
  Reduction reduction;

  double factor() const { return reduction == Reduction::kMean ? scale / count : scale; }
};

// `value` and `grad` are of the wide type: one number, or `count` for Reduction::kNone.
void quadratic_loss(const QuadraticLoss& loss, void* value, CpuRuntime& runtime);
void quadratic_loss(const QuadraticLoss& loss, void* value, CudaRuntime& runtime);
void quadratic_loss_backward(const QuadraticLoss& loss, const void* grad, void* grad_input,
                             CpuRuntime& runtime);
void quadratic_loss_backward(const QuadraticLoss& loss, const void* grad, void* grad_input,
                             CudaRuntime& runtime);

}  // namespace layerzoo
