#include "batch_norm/pool.h"
#include "batch_norm/sweep.cuh"

namespace layerzoo::batch_norm {

template struct PoolSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
