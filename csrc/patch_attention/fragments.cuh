// Tensor-core products of 16 rows of a head at a time.
//
// In a float[4] of results, element i lies in row lane / 4 + 8 * (i / 2) and in column
// 2 * (lane % 4) + i % 2 of its 16 x 8 block.
#pragma once

#include "common/half_pairs.cuh"

namespace layerzoo::attention {

// Values in a row of shared memory. At 48 bytes, the eight rows of a matrix meet no bank twice.
constexpr int kStride = 24;

template <int D>
constexpr int kGroups = (D + 7) / 8;

#define LZ_MMA_8(type)                                         \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type    \
      ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"      \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(b))

#define LZ_MMA_16(type)                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a0[0]), "r"(a0[1]), "r"(a1[0]), "r"(a1[1]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 750 && __CUDA_ARCH__ < 800
// Code for Turing, which may run on a later card too, has no instruction for bfloat16.
static __device__ __noinline__ float4 multiply_by_lanes(uint32_t top, uint32_t bottom, uint32_t b) {
  const int lane = threadIdx.x % kWarp;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const uint32_t left = __shfl_sync(kAllLanes, i / 2 % 2 ? bottom : top, lane / 4 * 4 + i / 4);
    const uint32_t right = __shfl_sync(kAllLanes, b, (lane % 4 * 2 + i % 2) * 4 + i / 4);
    const float2 row = unpack_pair<BFloat16>(left), column = unpack_pair<BFloat16>(right);
    sums[i % 4] += row.x * column.x + row.y * column.y;
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}
#endif

// sum += (16 x 8) (8 x 8). The host refuses the GPUs that lack tensor cores for T.
template <typename T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a)[2], uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
#if __CUDA_ARCH__ >= 750
    LZ_MMA_8("f16");
#endif
  } else {
#if __CUDA_ARCH__ >= 800
    LZ_MMA_8("bf16");
#elif __CUDA_ARCH__ >= 750
    const float4 product = multiply_by_lanes(a[0], a[1], b);
    sum[0] += product.x, sum[1] += product.y, sum[2] += product.z, sum[3] += product.w;
#endif
  }
}

// sum += (16 x 16) (16 x 8)
template <typename T>
__device__ __forceinline__ void mma(float (&sum)[4], const uint32_t (&a0)[2],
                                    const uint32_t (&a1)[2], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, Half>) {
    LZ_MMA_16("f16");
  } else {
    LZ_MMA_16("bf16");
  }
#else
  mma<T>(sum, a0, b0);
  mma<T>(sum, a1, b1);
#endif
}

#undef LZ_MMA_8
#undef LZ_MMA_16

// 16 rows, as 8 x 8 matrices: words[g][h] has channels from 8 g on, of the rows from 8 h on.
template <int D>
struct Fragment {
  uint32_t words[kGroups<D>][2];
};

#define LZ_LOAD_MATRICES(layout)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(w[0][0]), "=r"(w[0][1]), "=r"(w[1][0]), "=r"(w[1][1])              \
               : "r"(address + lane / 16 * 16)                                           \
               : "memory");                                                              \
  if constexpr (D > 16) {                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" layout ".shared.b16 {%0,%1}, [%2];"     \
                 : "=r"(w[2][0]), "=r"(w[2][1])                                          \
                 : "r"(address + 32)                                                     \
                 : "memory");                                                            \
  }

// Plain fragments go into `add_dots`, and transposed ones into `add_weighted`.
template <int D, bool kTransposed = false>
__device__ __forceinline__ Fragment<D> load_fragment(const uint16_t (*rows)[kStride]) {
  Fragment<D> fragment;
#if __CUDA_ARCH__ >= 750
  auto& w = fragment.words;
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned address = __cvta_generic_to_shared(rows[lane % 16]);
  if constexpr (kTransposed) {
    LZ_LOAD_MATRICES(".trans")
  } else {
    LZ_LOAD_MATRICES("")
  }
#endif
  return fragment;
}

#undef LZ_LOAD_MATRICES

// dots[h] += the dot products of `own` rows with the `other` rows from 8 h on.
template <typename T, int D>
__device__ __forceinline__ void add_dots(float (&dots)[2][4], const Fragment<D>& own,
                                         const Fragment<D>& other) {
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    mma<T>(dots[h], own.words[0], own.words[1], other.words[0][h], other.words[1][h]);
    if constexpr (D > 16) mma<T>(dots[h], own.words[2], other.words[2][h]);
  }
}

// Results of `add_dots`, rounded to be the weights of a next product.
template <typename T>
__device__ __forceinline__ Fragment<16> as_weights(const float (&values)[2][4]) {
  return {{{pack_pair<T>(values[0][0], values[0][1]), pack_pair<T>(values[0][2], values[0][3])},
           {pack_pair<T>(values[1][0], values[1][1]), pack_pair<T>(values[1][2], values[1][3])}}};
}

__device__ __forceinline__ Fragment<16> transposed(const Fragment<16>& weights) {
  Fragment<16> result = {};
#if __CUDA_ARCH__ >= 750
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
        : "=r"(result.words[i / 2][i % 2])
        : "r"(weights.words[i % 2][i / 2]));
  }
#endif
  return result;
}

// sums += weights (16 x 16) times the `other` rows.
template <typename T, int D>
__device__ __forceinline__ void add_weighted(float (&sums)[kGroups<D>][4],
                                             const Fragment<16>& weights,
                                             const Fragment<D>& other) {
#pragma unroll
  for (int g = 0; g < kGroups<D>; ++g) {
    mma<T>(sums[g], weights.words[0], weights.words[1], other.words[g][0], other.words[g][1]);
  }
}

}  // namespace layerzoo::attention
