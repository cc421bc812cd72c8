#include "batch_norm/edges.h"
#include "batch_norm/sweep.cuh"

namespace layerzoo::batch_norm {

template struct EdgeSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
