#include "fused_layers/edges.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {

template struct EdgeSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
