// The offsets of a packed batch start at 0, never fall, and end at its number of rows.
#pragma once

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

// Throws, with the batch's name; on a GPU, an assertion stops the stream's later kernels.
void check_offsets(const Batch& batch, CpuRuntime& runtime);
void check_offsets(const Batch& batch, CudaRuntime& runtime);

}  // namespace layerzoo
