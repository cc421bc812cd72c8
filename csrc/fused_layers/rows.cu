#include "fused_layers/rows.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {

template struct RowSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
