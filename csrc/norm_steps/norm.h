// What every kernel that fuses a BatchNorm knows of it.
//
// All of them have the same four steps, between which ranks may exchange their numbers:
//   moments   the mean and variance of the channel-last values y, per channel
//   apply     activation(weight * (y - mean) / sqrt(variance + eps) + bias)
//   sums      with g the gradient before the activation: the sums of g and of g * standardised y,
//             which are the gradients of bias and weight
//   backward  the gradient of y. Without sums, the moments count as constants.
//
// All arrays are contiguous, and those of rows start on 16 bytes. Those marked "wide" are float32,
// or float64 for float64 values. Sums are taken in a fixed order, so results repeat.
#pragma once

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo::batch_norm {

// `moments` steps write these rows of a (4, C) array.
enum Moment { kMean, kVariance, kUnbiasedVariance, kCount };

// Each is (C,) and wide.
struct Norm {
  const void *mean, *variance;
  const void* count;          // of the rows behind them; null for running statistics
  const void *weight, *bias;  // or null
  double eps, slope;
};

// Running statistics, which a batch of two rows or more moves. `mean` is null if there are none.
struct Running {
  void *mean = nullptr, *variance = nullptr;
  int64_t* batches = nullptr;
  double momentum = 0;
};

// Where a `moments` step leaves its results.
struct Moments {
  void* batch = nullptr;  // (4, C), wide; null if only what the step pools is needed
  Running running;
};

// The gradients of bias and weight, (C,) and wide; both are null where the moments are constants.
struct NormSums {
  void *bias = nullptr, *weight = nullptr;
};

}  // namespace layerzoo::batch_norm
