// Dividing the rows of a channel-last (B, M, C) array among threads.
#pragma once

#include <initializer_list>

#include "common/cuda.cuh"

namespace layerzoo {

// A thread's share: pack `pack` of row `row`, which counts through all clouds.
struct RowPack {
  int64_t cloud, row, pack;
};

// Item i of (B, rows, packs), by 32-bit division where that does: it is several times cheaper.
__device__ __forceinline__ RowPack row_pack(int64_t i, int64_t rows, int64_t packs) {
  if (((i | rows | packs) >> 32) == 0) {
    const unsigned row = unsigned(i) / unsigned(packs);
    return {row / unsigned(rows), row, unsigned(i) - row * unsigned(packs)};
  }
  return {i / packs / rows, i / packs, i % packs};
}

// Whether rows of `channels` values split into aligned packs of `width` in all of the arrays.
inline bool splits_into_packs(int64_t channels, int width,
                              std::initializer_list<const void*> arrays) {
  return channels % width == 0 && std::all_of(arrays.begin(), arrays.end(), [](const void* array) {
           return is_aligned(array, 16);
         });
}

template <typename To, typename From, int N>
__device__ __forceinline__ Pack<To, N> convert(const Pack<From, N>& pack) {
  Pack<To, N> converted;
#pragma unroll
  for (int i = 0; i < N; ++i) converted[i] = static_cast<To>(pack[i]);
  return converted;
}

}  // namespace layerzoo
