#include "common/cuda.cuh"
#include "ratio_sample/ratio_sample.h"

namespace layerzoo {
namespace {

__global__ void fill_slots(const Sampling sampling) {
  const int64_t slot = global_thread();
  if (slot >= sampling.samples.rows || sampling.index[slot] >= 0) return;
  sampling.index[slot] = sampling.batch.start(locate_row(sampling.samples, slot).cloud);
}

}  // namespace

void fill_empty_slots(const Sampling& sampling, CudaRuntime& runtime) {
  launch(fill_slots, thread_per_item(sampling.samples.rows), runtime, sampling);
}

}  // namespace layerzoo
