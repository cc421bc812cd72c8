#include "fused_layers/offset_max.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {

template struct OffsetMax<CudaRuntime>;

}  // namespace layerzoo::batch_norm
