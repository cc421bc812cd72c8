// A one-to-one matching of each pair of clouds whose total Euclidean distance is provably near the
// least there is. Memory is linear in N, and results repeat.
//
// It is an auction: points of x bid for points of y, and raise their prices. Whatever the prices p,
// no matching costs less than Σ_i min_j (distance(i, j) + p[j]) − Σ_j p[j], which is the proof.
#pragma once

#include "common/runtime.h"

namespace layerzoo {

template <typename T>  // float or double
struct Matching {
  const T* x;          // (B, N, D)
  const T* y;          // (B, N, D)
  int64_t clouds;      // B
  int count;           // N
  int dimensions;      // D
  double tolerance;    // the `error` at which to stop
  bool print_failure;  // for callers that can't look at `error`
  int64_t* match;      // (B, N): the row of y for each row of x; always a permutation
  T* error;            // (B,): cost <= (1 + error) * least cost; inf for a non-finite point
};

template <typename T>
void match_points(const Matching<T>& op, CpuRuntime& runtime);
template <typename T>
void match_points(const Matching<T>& op, CudaRuntime& runtime);

}  // namespace layerzoo
