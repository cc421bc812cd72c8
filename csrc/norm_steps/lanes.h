// V neighbouring channels of one row: the unit that a GPU thread or a CPU vector works on.
#pragma once

#include <cstring>

#include "common/dtype.h"

#if defined(__CUDA_ARCH__)
#define LZ_UNROLL _Pragma("unroll")
#define LZ_KEEP_LOOP _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define LZ_UNROLL
#define LZ_KEEP_LOOP
#else
#define LZ_KEEP_LOOP _Pragma("GCC unroll 1")
#define LZ_UNROLL LZ_KEEP_LOOP  // a loop that stays a loop is vectorised
#endif

#define LZ_EACH(i, count) LZ_UNROLL for (int i = 0; i < (count); ++i)

namespace layerzoo::batch_norm {

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

// What a T is computed as.
template <typename T>
using Value = std::conditional_t<std::is_integral_v<T>, int, Wide<T>>;

template <typename T, int V>
struct Lanes {
  T values[V];
  LZ_INLINE T& operator[](int i) { return values[i]; }
  LZ_INLINE const T& operator[](int i) const { return values[i]; }
};

// Lanes as they lie in memory.
template <typename T, int V, bool kPaired = kOnGpu && sizeof(T) == 2 && V % 2 == 0>
struct Stored {
  T values[V];

  LZ_INLINE Value<T> operator[](int i) const { return static_cast<Value<T>>(values[i]); }
  LZ_INLINE void assign(const Lanes<Value<T>, V>& lanes) {
    LZ_EACH(i, V) values[i] = static_cast<T>(lanes[i]);
  }
};

#ifdef __CUDACC__
// Two 16-bit values share a register, and are rounded by one instruction.
template <typename T, int V>
struct Stored<T, V, true> {
  uint32_t words[V / 2];

  LZ_INLINE Value<T> operator[](int i) const {
    const uint32_t word = words[i / 2];
    if constexpr (std::is_same_v<T, BFloat16>) {
      return as<float>(i % 2 ? word & 0xffff0000u : word << 16);
    } else if constexpr (std::is_same_v<T, Half>) {
      return i % 2 ? __high2float(as<__half2>(word)) : __low2float(as<__half2>(word));
    } else {
      return i % 2 ? word >> 16 : word & 0xffffu;
    }
  }

  LZ_INLINE void assign(const Lanes<Value<T>, V>& lanes) {
    LZ_EACH(i, V / 2) {
      const Value<T> low = lanes[2 * i], high = lanes[2 * i + 1];
      if constexpr (std::is_same_v<T, BFloat16>) {
        words[i] = as<uint32_t>(__floats2bfloat162_rn(low, high));
      } else if constexpr (std::is_same_v<T, Half>) {
        words[i] = as<uint32_t>(__floats2half2_rn(low, high));
      } else {
        words[i] = low | high << 16;
      }
    }
  }

 private:
  template <typename To, typename From>
  static LZ_INLINE To as(const From& from) {
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof(To));
    return to;
  }
};
#endif

#ifdef __CUDA_ARCH__
// The compiler moves only its own vector types in one instruction.
template <size_t kBytes>
using Word = std::conditional_t<
    kBytes % 16 == 0, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

template <typename W>
__device__ __forceinline__ void store_word(W* destination, const W& word) {
  *destination = word;
}

// Left to itself, it splits this one into four.
__device__ __forceinline__ void store_word(uint4* destination, const uint4& word) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(destination)),
               "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w));
}
#endif

// The array must not be written by the same kernel.
template <typename T, int V>
LZ_INLINE Stored<T, V> load(const void* array, int64_t offset) {
  const T* source = static_cast<const T*>(array) + offset;
  Stored<T, V> stored;
#ifdef __CUDA_ARCH__
  using W = Word<sizeof(stored)>;
  W words[sizeof(stored) / sizeof(W)];
  LZ_EACH(i, int{sizeof(stored) / sizeof(W)})
  words[i] = __ldg(reinterpret_cast<const W*>(source) + i);
  memcpy(static_cast<void*>(&stored), words, sizeof(stored));
#else
  memcpy(static_cast<void*>(&stored), source, sizeof(stored));
#endif
  return stored;
}

template <typename T, int V>
LZ_INLINE void store(void* array, int64_t offset, const Lanes<Value<T>, V>& lanes) {
  T* destination = static_cast<T*>(array) + offset;
  Stored<T, V> stored;
  stored.assign(lanes);
#ifdef __CUDA_ARCH__
  using W = Word<sizeof(stored)>;
  W words[sizeof(stored) / sizeof(W)];
  memcpy(words, &stored, sizeof(stored));
  LZ_EACH(i, int{sizeof(stored) / sizeof(W)}) {
    store_word(reinterpret_cast<W*>(destination) + i, words[i]);
  }
#else
  memcpy(static_cast<void*>(destination), &stored, sizeof(stored));
#endif
}

// The low half of indices[i]. Without a branch on their type, a GPU overlaps several such loads.
LZ_INLINE int32_t low_word(const Indices& indices, int64_t i) {
  return static_cast<const int32_t*>(indices.data)[i << indices.is_64_bit];
}

// indices[i], also without a branch.
LZ_INLINE int64_t whole_index(const Indices& indices, int64_t i) {
  const int32_t* words = static_cast<const int32_t*>(indices.data) + (i << indices.is_64_bit);
  const int32_t low = words[0], high = words[indices.is_64_bit];
  return int64_t{indices.is_64_bit ? high : low >> 31} << 32 | static_cast<uint32_t>(low);
}

// Division by a fixed number as one multiplication; exact while dividend * divisor < 2^64.
class Divisor {
 public:
  explicit Divisor(int64_t divisor) : inverse_(UINT64_MAX / (divisor > 0 ? divisor : 1)) {}

  LZ_INLINE int64_t quotient(int64_t dividend) const {
#ifdef __CUDA_ARCH__
    return __umul64hi(dividend + 1, inverse_);
#else
    return static_cast<unsigned __int128>(dividend + 1) * inverse_ >> 64;
#endif
  }

 private:
  uint64_t inverse_;
};

}  // namespace layerzoo::batch_norm
