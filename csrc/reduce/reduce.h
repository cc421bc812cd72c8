// reduce_neighbors folds each neighbourhood into one row, and never builds (B, M, K, C):
//
//   reduced[b, m, c] = max, min, weighted sum or mean over k of features[b, index[b, m, k], c]
//
// Features are (B, N, C) and index is (B, M, K). Slots of -1 take no part, and a row of them gives
// 0. NaN is passed on. The gradient for the features is a scatter, and for the weights a dot.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct Neighborhoods {
  DType dtype;
  int64_t clouds;     // B
  int64_t points;     // N
  int64_t queries;    // M
  int64_t neighbors;  // K
  int64_t channels;   // C
  const void* features;
  Indices index;
};

struct Sum {
  const void* weights;  // (B, M, K) of the wide type, or null for ones
  bool is_mean;
  void* reduced;  // (B, M, C)
};

struct Extreme {
  bool is_min;
  void* reduced;     // (B, M, C)
  int32_t* winners;  // (B, M, C): the first slot k that holds the result, or -1
};

// dots[b, m, k] = rows[b, m, :] . features[b, index[b, m, k], :]
struct Dot {
  const void* rows;  // (B, M, C)
  void* dots;        // (B, M, K) of the wide type
};

// Whether a later slot's value takes a maximum over. The first NaN wins and stays.
template <typename T>
LZ_INLINE bool beats(T value, T best) {
  return !(value <= best) & (best == best);
}

void reduce_neighbors(const Neighborhoods& table, const Sum& sum, CpuRuntime& runtime);
void reduce_neighbors(const Neighborhoods& table, const Sum& sum, CudaRuntime& runtime);
void reduce_neighbors(const Neighborhoods& table, const Extreme& extreme, CpuRuntime& runtime);
void reduce_neighbors(const Neighborhoods& table, const Extreme& extreme, CudaRuntime& runtime);
void dot_neighbors(const Neighborhoods& table, const Dot& dot, CpuRuntime& runtime);
void dot_neighbors(const Neighborhoods& table, const Dot& dot, CudaRuntime& runtime);

}  // namespace layerzoo
