#include "fused_layers/pool.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {

template struct PoolSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
