// The gradient of a set abstraction's first unit, in one pass over its rows and with no row stored.
//
// A row's gradient is scale * gated + per_y * y + constant, where the last two factors are known
// only after a pass over all rows. But y is linear in a point's features and the row's offset. So
// that pass also sums `gated` and the offsets for each point, and the rest follows point by point.
#pragma once

#include "fused_layers/fused_layers.h"

namespace layerzoo::eager_layers {

struct BallGradient {
  batch_norm::Rows y;  // gathered by an int32 index, ball after ball
  int64_t slots;       // of a ball
  batch_norm::Norm norm;
  const void* grad;
  batch_norm::NormSums of_norm;
  void* of_offset_weight;  // (3, C), wide
  void* of_x;              // like y.x
};

// It adds with atomics, four float32 values at a time.
inline bool has_one_pass_gradient(DType dtype, int64_t channels) {
  return dtype != DType::kFloat64 && channels % 4 == 0;
}

void one_pass_gradient(const BallGradient& gradient, CudaRuntime& runtime);

}  // namespace layerzoo::eager_layers
