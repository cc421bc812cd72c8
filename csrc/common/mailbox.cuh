// Host memory that kernels write to directly. For a few numbers, that is quicker than a copy.
#pragma once

#include <memory>

#include "common/cuda.cuh"

namespace layerzoo {

// The calling thread's own, valid until its next call. Read it after `wait_for`.
inline int64_t* mailbox(int64_t count) {
  struct Free {
    void operator()(int64_t* memory) const { cudaFreeHost(memory); }
  };
  thread_local std::unique_ptr<int64_t, Free> memory;
  thread_local int64_t capacity = 0;
  if (count > capacity) {
    const int64_t room = std::max<int64_t>(2 * count, 4096);
    int64_t* fresh;
    check_cuda(
        cudaHostAlloc(&fresh, room * sizeof(int64_t), cudaHostAllocPortable | cudaHostAllocMapped));
    memory.reset(fresh);
    capacity = room;
  }
  return memory.get();
}

inline void wait_for(CudaRuntime& runtime) { check_cuda(cudaStreamSynchronize(runtime.stream())); }

}  // namespace layerzoo
