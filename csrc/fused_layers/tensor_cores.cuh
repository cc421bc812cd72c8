// A warp's products of half types, from Ampere on. For older GPUs they compile to nothing.
//
// Of a 16 x 8 block of results, a thread's element i lies in row lane / 4 + 8 * (i / 2) and in
// column 2 * (lane % 4) + i % 2.
#pragma once

#include "common/cuda.cuh"
#include "norm_steps/lanes.h"

namespace layerzoo::batch_norm {

template <typename T>
__device__ __forceinline__ void multiply_add(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                             uint32_t a3, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define LZ_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type   \
      ".f32"                                                   \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])         \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    LZ_MMA("f16");
  } else {
    LZ_MMA("bf16");
  }
#undef LZ_MMA
#endif
}

// A row-major matrix in shared memory. The padding keeps eight rows from sharing a bank.
template <typename T, int kColumns>
struct SharedMatrix {
  static constexpr int kStride = kColumns + 8;
  T* values;

  __device__ T* at(int row, int column) const { return values + row * kStride + column; }

  // The 16 x 16 block at (i, k), where k is the axis that a product sums over: the columns, or the
  // rows if kSumsRows. Words 1 and 3 are 8 further along i, and 2 and 3 along k.
  template <bool kSumsRows>
  __device__ __forceinline__ void read(uint32_t (&words)[4], int i, int k) const {
#if __CUDA_ARCH__ >= 800
    const int lane = threadIdx.x % kWarp;
    i += lane / 8 % 2 * 8, k += lane / 16 * 8;
    const uint32_t address =
        __cvta_generic_to_shared(kSumsRows ? at(k + lane % 8, i) : at(i + lane % 8, k));
#define LZ_READ(layout)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address)                                                            \
               : "memory")
    if constexpr (kSumsRows) {
      LZ_READ(".trans");
    } else {
      LZ_READ("");
    }
#undef LZ_READ
#endif
  }
};

// A warp's kM x kN share of a product, whose corner is (m, n).
template <typename T, int kM, int kN>
struct WarpProduct {
  int m, n;
  float blocks[kM / 16][kN / 8][4] = {};

  template <int kDepth, bool kSumsLeftRows, bool kSumsRightRows, typename Left, typename Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
#pragma unroll 4
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t a[kM / 16][4], b[4];
      LZ_EACH(i, kM / 16) left.template read<kSumsLeftRows>(a[i], m + 16 * i, k);
      LZ_EACH(j, kN / 16) {
        right.template read<kSumsRightRows>(b, n + 16 * j, k);
        LZ_EACH(i, kM / 16) {
          LZ_EACH(half, 2) {
            multiply_add<T>(blocks[i][2 * j + half], a[i][0], a[i][1], a[i][2], a[i][3], b[half],
                            b[half + 2]);
          }
        }
      }
    }
  }

  // A thread holds pairs of neighbouring columns: one for each i < kM / 8 and j < kN / 8.
  __device__ int row(int i) const { return m + 8 * i + threadIdx.x % kWarp / 4; }
  __device__ int column(int j) const { return n + 8 * j + threadIdx.x % 4 * 2; }
  __device__ Lanes<float, 2> pair(int i, int j) const {
    return {blocks[i / 2][j][i % 2 * 2], blocks[i / 2][j][i % 2 * 2 + 1]};
  }
};

}  // namespace layerzoo::batch_norm
