// A hash set of row numbers, with open addressing. The keys stay in the caller's array and are
// compared in full, so no two keys are ever taken for one.
#pragma once

#include <algorithm>
#include <bit>

#include "common/dtype.h"

namespace layerzoo {

LZ_INLINE uint32_t mix_bits(uint32_t word) {
  word = (word ^ word >> 16) * 0x85ebca6bu;
  word = (word ^ word >> 13) * 0xc2b2ae35u;
  return word ^ word >> 16;
}

struct RowSet {
  int* buckets;  // all -1 at first
  uint32_t mask;

  // Most searches are for absent keys, which end at once in a set that is mostly empty.
  static int64_t buckets_for(int64_t rows) {
    return std::min(std::bit_ceil<uint64_t>(4 * rows + 16), uint64_t{1} << 32);
  }

  // Returns the row that stands for the key: the first to be inserted with it.
  template <typename HasKey>
  LZ_INLINE int insert(uint32_t hash, int row, const HasKey& has_key) const {
    for (;; ++hash) {
      int* bucket = buckets + (hash & mask);
#ifdef __CUDA_ARCH__
      const int held = atomicCAS(bucket, -1, row);
#else
      const int held = *bucket;
      if (held < 0) *bucket = row;
#endif
      if (held < 0) return row;
      if (has_key(held)) return held;
    }
  }

  // The row that `has_key`, or -1.
  template <typename HasKey>
  LZ_INLINE int find(uint32_t hash, const HasKey& has_key) const {
    for (;; ++hash) {
      const int held = buckets[hash & mask];
      if (held < 0 || has_key(held)) return held;
    }
  }
};

}  // namespace layerzoo
