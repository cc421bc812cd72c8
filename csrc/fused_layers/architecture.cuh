// Which of the kernels for newer GPUs may run.
#pragma once

#include <atomic>

#include "common/cuda.cuh"

namespace layerzoo::batch_norm {

template <typename = void>
__global__ void do_nothing() {}

// As in 90, of the code that runs on this device, which may have been built for an older one.
inline int running_architecture() {
  static std::atomic<int> known[64];
  int device;
  check_cuda(cudaGetDevice(&device));
  const bool has_place = device < std::ssize(known);
  if (has_place && known[device] > 0) return known[device];
  cudaFuncAttributes built;
  check_cuda(cudaFuncGetAttributes(&built, do_nothing<>));
  if (has_place) known[device] = built.ptxVersion;
  return built.ptxVersion;
}

}  // namespace layerzoo::batch_norm
