#include "batch_norm_act/steps.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {

template struct ActivationSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
