// The steps over edges on a GPU, for channels that fill whole cache lines.
#pragma once

#include "fused_layers/fused_layers.h"

namespace layerzoo::batch_norm {

bool has_cached_moments(const Edges& y);
void cached_moments(const Edges& y, const void* weight, const Moments& moments,
                    const EdgeSummary& summary, CudaRuntime& runtime);

// It adds with atomics, and needs a cloud's sums to fit in shared memory.
bool has_cached_backward(const Edges& y);
void cached_backward(const Edges& y, const EdgeSummary& summary, const Norm& norm, const void* grad,
                     const NormSums& sums, void* grad_uv, CudaRuntime& runtime);

}  // namespace layerzoo::batch_norm
