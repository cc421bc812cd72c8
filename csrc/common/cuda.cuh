// Launching kernels, and the device-side pieces that most of them share.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

inline int current_device() {
  int device;
  check_cuda(cudaGetDevice(&device));
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
inline int max_shared_bytes() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// The dynamic shared memory that a kernel is known to be allowed on the current device, 0 at first.
// Asking the driver takes as long as a launch. A list for each thread needs no lock.
inline int& known_allowance(const void* kernel) {
  struct Allowance {
    const void* kernel;
    int device, bytes;
  };
  thread_local std::vector<Allowance> known;
  const int device = current_device();
  for (Allowance& entry : known) {
    if (entry.kernel == kernel && entry.device == device) return entry.bytes;
  }
  known.push_back({kernel, device, 0});
  return known.back().bytes;
}

// Past 48 KB, static memory included, a kernel must opt in. It always asks for all there is: the
// setting is global, so a smaller one could undo that of another thread before its launch.
inline void allow_shared_memory(const void* kernel, size_t bytes) {
  if (bytes <= 32 * 1024) return;
  int& allowed = known_allowance(kernel);
  if (bytes <= static_cast<size_t>(allowed)) return;
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  allowed = attributes.maxDynamicSharedSizeBytes;
  if (bytes <= static_cast<size_t>(allowed)) return;
  const int most = max_shared_bytes() - static_cast<int>(attributes.sharedSizeBytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  allowed = most;
}

// Grids are one-dimensional, since the other dimensions stop at 65,535. An empty one does nothing.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, CudaRuntime& runtime,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("the input is too large for one launch");
  allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  kernel<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes, runtime.stream()>>>(
      arguments...);
  check_cuda(cudaGetLastError());
}

inline Grid thread_per_item(int64_t items, int threads = 256) {
  return {ceil_div(items, threads), threads};
}

inline void clear(void* memory, size_t bytes, CudaRuntime& runtime) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(memory, 0, bytes, runtime.stream()));
}

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

__device__ __forceinline__ int64_t global_thread() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <typename T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// N values that move in one memory instruction (or in several of 16 bytes).
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <typename T>
constexpr int kPackWidth = 16 / sizeof(T);

template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* source) {
  return *reinterpret_cast<const Pack<T, N>*>(source);
}

template <int N, typename T>
__device__ __forceinline__ void store_pack(T* destination, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(destination) = pack;
}

// For results too large for the cache: leaves it to the data that is read again.
template <int N, typename T>
__device__ __forceinline__ void stream_pack(T* destination, const Pack<T, N>& pack) {
  if constexpr (sizeof(pack) == 16) {
    __stcs(reinterpret_cast<uint4*>(destination), *reinterpret_cast<const uint4*>(&pack));
  } else {
    store_pack(destination, pack);
  }
}

// One instruction per four floats from Hopper and CUDA 12.1 on.
template <int N, typename T>
__device__ __forceinline__ void atomic_add_pack(T* destination, const Pack<T, N>& pack) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (std::is_same_v<T, float> && N % 4 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      atomicAdd(reinterpret_cast<float4*>(destination + i),
                make_float4(pack[i], pack[i + 1], pack[i + 2], pack[i + 3]));
    }
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(destination + i, pack[i]);
  }
}

// The sum over each aligned group of `width` lanes, in every lane of the group.
template <typename T>
__device__ __forceinline__ T warp_sum(T value, int width = kWarp) {
  for (int step = width / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// The sum over the block, in a fixed order, in every thread. Blocks hold whole warps.
template <typename T>
__device__ T block_sum(T value) {
  __shared__ T per_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = warp_sum(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) per_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarp ? per_warp[lane] : T{0});
}

}  // namespace layerzoo
