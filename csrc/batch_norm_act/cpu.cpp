#include "batch_norm_act/steps.h"
#include "norm_steps/sweep_cpu.h"

namespace layerzoo::batch_norm {

template struct ActivationSteps<CpuRuntime>;

}  // namespace layerzoo::batch_norm
