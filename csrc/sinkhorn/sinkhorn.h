// The debiased Sinkhorn divergence of each pair of clouds, with cost ½‖x − y‖² and uniform weights,
// and its gradients. A pair with an empty cloud gives 0, and one with a non-finite point NaN.
// Padded rows get a gradient of 0. Memory is linear in N + M, and every sum has a fixed order.
#pragma once

#include "common/runtime.h"
#include "packed/layout.h"

namespace layerzoo {

// The number of passes grows as 1 / (1 - scaling), and nothing can interrupt them.
constexpr double kMaxScaling = 0.9999;

template <typename T>  // float or double
struct Sinkhorn {
  Batch batch[2];      // of x and of y, both padded or both packed
  const T* points[2];  // (rows, D) each
  int64_t dimensions;  // D
  double blur;         // above 0; the last temperature is its square
  double scaling;      // up to kMaxScaling: the ratio of one scale to the one before
  T* divergence;       // (B,)
  T* gradient[2];      // like `points`
};

template <typename T>
void sinkhorn_divergence(const Sinkhorn<T>& op, CpuRuntime& runtime);
template <typename T>
void sinkhorn_divergence(const Sinkhorn<T>& op, CudaRuntime& runtime);

}  // namespace layerzoo
