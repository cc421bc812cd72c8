// Which of the kernels for newer GPUs are compiled, and which may run.
#pragma once

#include <atomic>

#include "common/cuda.cuh"

namespace layerzoo {

// What the code that is being compiled may use.
enum Generation { kTuring = 1, kAmpere, kHopper };

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LZ_GENERATION kHopper
#elif __CUDA_ARCH__ >= 800
#define LZ_GENERATION kAmpere
#else
#define LZ_GENERATION kTuring
#endif

// A card may run code for an older one. This kernel's bound tells the host which the driver chose.
static __global__ void __launch_bounds__(LZ_GENERATION* kWarp) show_generation() {}

static inline Generation running_generation() {
  static std::atomic<Generation> known[64];
  int device;
  check_cuda(cudaGetDevice(&device));
  const bool has_place = device < std::ssize(known);
  if (has_place && known[device] >= kTuring) return known[device];
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, show_generation));
  const auto generation = static_cast<Generation>(attributes.maxThreadsPerBlock / kWarp);
  if (has_place) known[device] = generation;
  return generation;
}

}  // namespace layerzoo
