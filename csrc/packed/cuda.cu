#include "common/cuda.cuh"
#include "packed/offsets.h"

namespace layerzoo {
namespace {

__global__ void assert_offsets(Batch batch) {
  const int64_t i = global_thread();
  if (i > batch.clouds) return;
  const int64_t offset = batch.starts[i];
  assert((i > 0 || offset == 0) && "offsets must start at 0");
  assert((i == 0 || offset >= batch.starts[i - 1]) && "offsets must not decrease");
  assert((i < batch.clouds || offset == batch.rows) && "offsets must end at the number of rows");
}

}  // namespace

void check_offsets(const Batch& batch, CudaRuntime& runtime) {
  launch(assert_offsets, thread_per_item(batch.clouds + 1), runtime, batch);
}

}  // namespace layerzoo
