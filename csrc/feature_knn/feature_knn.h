// The k nearest points of each query, for any number of dimensions, with no spatial index.
//
// Neighbours are sorted by their sum of squared differences, ties to the lowest index. A point at a
// distance that is not finite is none. An empty slot has index -1 and an infinite distance.
#pragma once

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

struct FeatureKnn {
  DType dtype;
  const void* query;   // (B, M, D)
  const void* points;  // (B, N, D)
  Batch query_batch, point_batch;
  int dimensions;
  int64_t k;
  bool exclude_self;  // point i is no neighbour of query i
  int64_t* index;     // (B, M, k)
  void* distance;     // (B, M, k), of the widened type
};

void feature_knn(const FeatureKnn& search, CpuRuntime& runtime);
void feature_knn(const FeatureKnn& search, CudaRuntime& runtime);

}  // namespace layerzoo
