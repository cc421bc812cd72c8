// The four float types, the type each is summed in, and the switch from a DType to a C++ type.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define LZ_INLINE __host__ __device__ __forceinline__
#else
#include "common/half.h"
#define LZ_INLINE inline
#endif

namespace layerzoo {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#endif

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64 };

// Sums, distances and losses are computed in at least float32.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType widened(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// dispatch(dtype, [&]<typename T>() { ... });
template <typename Body>
decltype(auto) dispatch(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body.template operator()<Half>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    case DType::kFloat32:
      return body.template operator()<float>();
    default:
      return body.template operator()<double>();
  }
}

// For kernels that only move values: T is an unsigned integer of the dtype's size.
template <typename Body>
decltype(auto) dispatch_bits(DType dtype, Body&& body) {
  switch (size_of(dtype)) {
    case 2:
      return body.template operator()<uint16_t>();
    case 4:
      return body.template operator()<uint32_t>();
    default:
      return body.template operator()<uint64_t>();
  }
}

// An array of int32 or int64. The branch is uniform, and cheaper than compiling each kernel twice.
struct Indices {
  const void* data = nullptr;
  bool is_64_bit = false;

  LZ_INLINE int64_t operator[](int64_t i) const {
    return is_64_bit ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  LZ_INLINE explicit operator bool() const { return data != nullptr; }
};

LZ_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LZ_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace layerzoo
