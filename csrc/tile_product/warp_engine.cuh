// Multiplies a stage warp by warp: on the tensor cores of sm_75 and later, or exactly, with fused
// multiply-adds.
//
// All engines keep their sums as tensor cores do. In a strip of 16 rows, sums[4 * j + 2 * h + e] is
// at row lane / 4 + 8 * h and column 8 * j + 2 * (lane % 4) + e.
#pragma once

#include "tile_product/staging.cuh"

namespace layerzoo {

template <typename T, int kRows, int kColumns, bool kAcross, bool kExact, int kStages = 2,
          int kStrips_ = 2>
struct WarpEngine : Tile<T, kRows, kColumns, kRows*(kColumns > 32 ? 4 : 2) / kStrips_, kStages, 0> {
  using W = Wide<T>;
  static constexpr int kStrips = kStrips_, kWarpColumns = kColumns > 32 ? kColumns / 2 : kColumns;
  static constexpr int kBlocksPerCore = 256 / kRows;

  // Code for a card holds only the engines that it runs. Hopper's own can't read TF32 across.
  static constexpr __device__ bool is_built() {
    if (kRows > 128) return LZ_GENERATION == kHopper;  // others have too little shared memory
    if (kExact) return sizeof(T) > 2 || LZ_GENERATION == kTuring;
    if (LZ_GENERATION == kTuring) return std::is_same_v<T, Half> && kColumns <= 64;
    return LZ_GENERATION == kAmpere || (kAcross && sizeof(T) == 4);
  }

  W sums[kStrips][kWarpColumns / 2] = {};

  static __device__ int first_row(int strip) {
    return threadIdx.x % kColumnThreads / kWarp * (16 * kStrips) + 16 * strip;
  }
  static __device__ int first_column() { return threadIdx.x / kColumnThreads * kWarpColumns; }

  template <typename Refill>
  __device__ __forceinline__ void multiply(const Piece* stage, const Refill& refill) {
    __syncthreads();
    refill();
    const Piece* left = stage + (first_row(0) - own_row()) * kLinePieces;
    const Piece* right = stage + this->kLeftPieces + (first_column() - own_column()) * kLinePieces;
    if constexpr (kExact) {
#pragma unroll 2
      for (int depth = 0; depth < kDepth<T>; depth += kPackWidth<T>) exactly(left, right, depth);
    } else {
#pragma unroll
      for (int depth = 0; depth < kDepth<T>; depth += 2 * kPackWidth<T>) {
        on_tensor_cores(left, right, depth);
      }
    }
  }

  __device__ void finish() {}

 private:
  static constexpr int kColumnThreads = 2 * kRows / kStrips;  // that have the same columns

  // Pointers take as much of a warp's place as they can, so that the rest folds into constants.
  static constexpr bool kSharesPanel = kAcross && kDepth<T> > 32;
  static __device__ int own_row() { return kSharesPanel ? first_row(0) : 0; }
  static __device__ int own_column() { return kSharesPanel ? first_column() : 0; }

  using Depths = Pack<T, kPackWidth<T>>;

  static __device__ __forceinline__ Depths depths_of(const Piece* operand, int outer, int depth) {
    if constexpr (kAcross) {
      Depths values;
#pragma unroll
      for (int d = 0; d < kPackWidth<T>; ++d)
        values[d] = *element<true, T>(operand, outer, depth + d);
      return values;
    } else {
      return load_pack<kPackWidth<T>>(element<false, T>(operand, outer, depth));
    }
  }

  __device__ __forceinline__ void exactly(const Piece* left, const Piece* right, int depth) {
    const unsigned lane = threadIdx.x % kWarp;
    Depths rows[2 * kStrips];
#pragma unroll
    for (int r = 0; r < 2 * kStrips; ++r) {
      rows[r] = depths_of(left, own_row() + 8 * r + lane / 4, depth);
    }
#pragma unroll
    for (int c = 0; c < kWarpColumns / 4; ++c) {
      const Depths column =
          depths_of(right, own_column() + c / 2 * 8 + lane % 4 * 2 + c % 2, depth);
#pragma unroll
      for (int r = 0; r < 2 * kStrips; ++r) {
        W& sum = sums[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2];
#pragma unroll
        for (int d = 0; d < kPackWidth<T>; ++d) sum = fma(W(rows[r][d]), W(column[d]), sum);
      }
    }
  }

  // 16 rows or columns by two pieces of depth, as four blocks: block b is at outer 8 * (b % 2) and
  // piece b / 2.
  static __device__ __forceinline__ void load_blocks(const Piece* operand, int outer, int depth,
                                                     uint32_t (&blocks)[4]) {
    const unsigned lane = threadIdx.x % kWarp;
    if constexpr (!kAcross) {
      const T* line =
          element<false, T>(operand, outer + lane % 16, depth + lane / 16 * kPackWidth<T>);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                   : "r"(shared_address(line)));
    } else if constexpr (sizeof(T) == 2) {
      const T* line =
          element<true, T>(operand, outer + (lane & 8), depth + lane / 16 * 8 + lane % 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3])
                   : "r"(shared_address(line)));
    } else {
      // Any order of depths gives the sum, and this one meets every bank once.
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        blocks[b] = *element<true, uint32_t>(operand, outer + b % 2 * 8 + lane / 4,
                                             depth + lane % 4 * 2 + b / 2);
      }
    }
  }

#define LZ_MMA(shape_and_types)                                          \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[2]))

  static __device__ __forceinline__ void add_product(float* sum, const uint32_t* left,
                                                     const uint32_t* right) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<T, Half>) LZ_MMA("m16n8k16.row.col.f32.f16.f16.f32");
    if constexpr (std::is_same_v<T, BFloat16>) LZ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    if constexpr (std::is_same_v<T, float>) LZ_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#else
#pragma unroll
    for (int half = 0; half < 4; half += 2) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(left[half]), "r"(left[half + 1]), "r"(right[half]));
    }
#endif
  }
#undef LZ_MMA

  __device__ __forceinline__ void on_tensor_cores(const Piece* left, const Piece* right,
                                                  int depth) {
    uint32_t rows[kStrips][4], columns[4];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) load_blocks(left, own_row() + 16 * s, depth, rows[s]);
#pragma unroll
    for (int c = 0; c < kWarpColumns; c += 16) {
      load_blocks(right, own_column() + c, depth, columns);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        add_product(&sums[s][c / 2], rows[s], columns);
        add_product(&sums[s][c / 2 + 4], rows[s], columns + 1);
      }
    }
  }
};

}  // namespace layerzoo
