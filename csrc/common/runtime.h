// What a kernel needs from its host: scratch memory, and threads or a stream.
//
// Each op overloads its entry points on CpuRuntime and CudaRuntime. They report bad input by
// throwing: std::out_of_range reaches Python as IndexError, std::invalid_argument as ValueError.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace layerzoo {

class Allocator {
 public:
  // Uninitialised, aligned to 64 bytes, and valid until the op returns. Not thread-safe.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

 protected:
  ~Allocator() = default;
  virtual void* allocate(size_t bytes) = 0;
};

class CpuRuntime : public Allocator {
 public:
  virtual int threads() const = 0;

  // Calls body(begin, end) on ranges that cover [0, count), of `grain` items or more each.
  // An exception thrown by the body is rethrown here.
  template <typename Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    const Task task = [](const void* context, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(context))(begin, end);
    };
    if (count > 0) run(count, grain, task, &body);
  }

 protected:
  using Task = void (*)(const void* context, int64_t begin, int64_t end);
  ~CpuRuntime() = default;
  virtual void run(int64_t count, int64_t grain, Task task, const void* context) const = 0;
};

// The grain at which a range is worth a thread, for items of about `cost` operations each.
inline int64_t grain_for(int64_t cost) { return 1 + 32768 / (cost + 1); }

class CudaRuntime : public Allocator {
 public:
  virtual CUstream_st* stream() const = 0;

 protected:
  ~CudaRuntime() = default;
};

}  // namespace layerzoo
