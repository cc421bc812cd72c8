// Arrays that share a few allocations, since torch takes longer to make a tensor than a GPU to
// fill a small one.
#pragma once

#include <cstdlib>

#include "common/torch.h"

namespace layerzoo {
inline namespace LZ_DEVICE {

inline int32_t type_code(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

inline int64_t bytes_of(const Sizes& sizes, ScalarType type) {
  int64_t bytes = aoti_torch_dtype_element_size(type_code(type));
  for (const int64_t size : sizes) bytes *= size;
  return bytes;
}

// Contiguous, and `offset` bytes into its owner.
struct Array {
  Tensor owner;
  int64_t offset;
  ScalarType type;
  Sizes sizes;

  static Array of(const Tensor& tensor) {
    return {tensor, 0, tensor.scalar_type(), sizes_of(tensor)};
  }

  template <typename T = void>
  T* data() const {
    const char* start = static_cast<const char*>(owner.const_data_ptr()) + offset;
    return reinterpret_cast<T*>(const_cast<char*>(start));
  }
  int64_t count() const {
    int64_t count = 1;
    for (const int64_t size : sizes) count *= size;
    return count;
  }
  // Of an array that has an allocation to itself.
  const Tensor& tensor() const {
    require(owner.scalar_type() == type && offset == 0, "a result that shares no memory");
    return owner;
  }
};

// Cuts arrays from slabs, each of which lives as long as any of its arrays. Those over
// `largest` bytes get an allocation each, so that they are freed early.
class Arena {
 public:
  Arena(const Call& call, int64_t slab_bytes, int64_t largest)
      : call_(call), slab_bytes_(slab_bytes), largest_(std::min(largest, slab_bytes)) {}

  Array empty(const Sizes& sizes, ScalarType type) {
    // As with torch's own cache, a memory checker can then tell the arrays apart.
    static const bool is_off = std::getenv("PYTORCH_NO_CUDA_MEMORY_CACHING") != nullptr;
    const int64_t bytes = round_up(bytes_of(sizes, type), kAlignment);
    if (is_off || bytes > largest_) return Array::of(call_.empty(sizes, type));
    if (!slab_ || used_ + bytes > slab_bytes_) {
      slab_ = call_.empty({slab_bytes_}, ScalarType::Byte), used_ = 0;
    }
    used_ += bytes;
    return {*slab_, used_ - bytes, type, sizes};
  }

 private:
  static constexpr int64_t kAlignment = 256;  // what cuBLAS asks for

  const Call& call_;
  const int64_t slab_bytes_, largest_;
  std::optional<Tensor> slab_;
  int64_t used_ = 0;
};

// What kernels get in place of the call: its stream or threads, and scratch memory from an arena.
class ArenaRuntime final : public DeviceRuntime {
 public:
  ArenaRuntime(const Call& call, Arena& arena) : call_(call), arena_(arena) {}

#ifdef USE_CUDA
  CUstream_st* stream() const override { return stream_; }
#else
  int threads() const override { return call_.threads(); }
#endif

 private:
  void* allocate(size_t bytes) override {
    return kept_.emplace_back(arena_.empty({static_cast<int64_t>(bytes)}, ScalarType::Byte)).data();
  }

  const Call& call_;
  Arena& arena_;
  std::vector<Array> kept_;

#ifdef USE_CUDA
  CUstream_st* const stream_ = call_.stream();
#else
  void run(int64_t count, int64_t grain, Task task, const void* context) const override {
    call_.parallel_for(count, grain,
                       [&](int64_t begin, int64_t end) { task(context, begin, end); });
  }
#endif
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo
