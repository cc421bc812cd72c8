// Multiplies a stage with Hopper's wgmma: four warps take 64 rows straight from shared memory, and
// the product runs on while they start the next copies. Sums lie as in warp_engine.cuh.
#pragma once

#include "tile_product/staging.cuh"

namespace layerzoo {

// The instruction names every register. Operands 0 and 1 are the descriptors.
// clang-format off
#define LZ_NAMES_32 \
  "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define LZ_NAMES_64 LZ_NAMES_32 \
  ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define LZ_NAMES_96 LZ_NAMES_64 \
  ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define LZ_NAMES_128 LZ_NAMES_96 \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define LZ_NAMES_256 LZ_NAMES_128 \
  ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97" \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113" \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
#define LZ_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LZ_SUMS_32(i) LZ_FOUR(i), LZ_FOUR(i + 4), LZ_FOUR(i + 8), LZ_FOUR(i + 12)
#define LZ_SUMS_64(i) LZ_SUMS_32(i), LZ_SUMS_32(i + 16)
#define LZ_SUMS_96(i) LZ_SUMS_64(i), LZ_SUMS_32(i + 32)
#define LZ_SUMS_128(i) LZ_SUMS_64(i), LZ_SUMS_64(i + 32)
#define LZ_SUMS_256(i) LZ_SUMS_128(i), LZ_SUMS_128(i + 64)
#define LZ_WGMMA(columns, types, layout) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types \
               " {" LZ_NAMES_##columns "}, %0, %1, 1, 1, 1" layout ";" \
               : "+l"(left), "+l"(right), LZ_SUMS_##columns(0))
#define LZ_DEFINE_WGMMA(columns) \
  template <typename T, bool kAcross> \
  __device__ __forceinline__ void wgmma(float (&sums)[columns / 2], uint64_t left, uint64_t right) { \
    constexpr bool kIsHalf = std::is_same_v<T, Half>; \
    if constexpr (sizeof(T) == 4) LZ_WGMMA(columns, "k8.f32.tf32.tf32", ""); \
    else if constexpr (kIsHalf && kAcross) LZ_WGMMA(columns, "k16.f32.f16.f16", ", 1, 1"); \
    else if constexpr (kIsHalf) LZ_WGMMA(columns, "k16.f32.f16.f16", ", 0, 0"); \
    else if constexpr (kAcross) LZ_WGMMA(columns, "k16.f32.bf16.bf16", ", 1, 1"); \
    else LZ_WGMMA(columns, "k16.f32.bf16.bf16", ", 0, 0"); \
  }
LZ_DEFINE_WGMMA(32)
LZ_DEFINE_WGMMA(64)
LZ_DEFINE_WGMMA(96)
LZ_DEFINE_WGMMA(128)
LZ_DEFINE_WGMMA(256)
// clang-format on

// Each group of four warps takes kStrips times 64 rows, and all columns.
template <typename T, int kRows, int kColumns, bool kAcross, int kStages, int kPending, int kBlocks,
          int kStrips_ = 1>
struct HopperEngine : Tile<T, kRows, kColumns, 2 * kRows / kStrips_, kStages, kPending> {
  static constexpr int kStrips = kStrips_, kWarpColumns = kColumns, kBlocksPerCore = kBlocks;

  static constexpr __device__ bool is_built() { return LZ_GENERATION == kHopper; }

  float sums[kStrips][kColumns / 2] = {};

  static __device__ int first_row(int strip) {
    return group_row(strip) + threadIdx.x / kWarp % 4 * 16;
  }
  static __device__ int first_column() { return 0; }

  template <typename Refill>
  __device__ __forceinline__ void multiply(const Piece* stage, const Refill& refill) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    // An instruction sums over two pieces of each line or, across, over 16 lines.
    constexpr int kStep = kAcross ? 16 * kLinePieces : 2;
    const uint64_t right = descriptor(stage + this->kLeftPieces);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        const uint64_t left = descriptor(stage + group_row(s) * kLinePieces);
        wgmma<T, kAcross>(sums[s], left + part * kStep, right + part * kStep);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    refill();
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  __device__ __forceinline__ void finish() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler doesn't know that the wait changes the sums, and might read them before it.
#pragma unroll
    for (int i = 0; i < kStrips * kColumns / 2; ++i) {
      asm volatile("" : "+f"(sums[i / (kColumns / 2)][i % (kColumns / 2)])::"memory");
    }
  }

 private:
  static __device__ int group_row(int strip) { return (threadIdx.x / 128 * kStrips + strip) * 64; }

  // In pieces: where the operand starts, and how far apart its panels and its sets of 8 lines are.
  static __device__ __forceinline__ uint64_t descriptor(const Piece* operand) {
    constexpr uint64_t kPanel = kAcross ? kDepth<T> * kLinePieces : 1;
    constexpr uint64_t kEightLines = 8 * kLinePieces, kSwizzledBy128Bytes = 1;
    return (shared_address(operand) & 0x3ffff) / sizeof(Piece) | kPanel << 16 | kEightLines << 32 |
           kSwizzledBy128Bytes << 62;
  }
};

}  // namespace layerzoo
