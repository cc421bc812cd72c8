#include "batch_norm/rows.h"
#include "batch_norm/sweep.cuh"

namespace layerzoo::batch_norm {

template struct RowSteps<CudaRuntime>;

}  // namespace layerzoo::batch_norm
