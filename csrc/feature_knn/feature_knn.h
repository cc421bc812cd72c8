// The k nearest points of each query, for any number of dimensions, with no spatial index.
//
// Neighbours are sorted by their sum of squared differences, ties to the lowest index. A point at a
// distance that is not finite is none. An empty slot has index -1 and an infinite distance.
#pragma once

#include "common/runtime.h"
#include "packed/layout.h"

namespace layerzoo {

struct FeatureKnn {
  DType dtype;
  const void* query;               // (query_batch.rows, D)
  const void* points;              // (point_batch.rows, D)
  Batch query_batch, point_batch;  // both padded, or both packed
  int dimensions;
  int64_t k;
  bool exclude_self;  // point i is no neighbour of query i
  int64_t* index;     // (query_batch.rows, k)
  void* distance;     // (query_batch.rows, k), of the widened type

  // What is added to a cloud's own indices: those of a packed batch are its rows.
  LZ_INLINE int64_t first_index(int64_t cloud) const {
    return is_packed(point_batch) ? point_batch.start(cloud) : 0;
  }
};

void feature_knn(const FeatureKnn& search, CpuRuntime& runtime);
void feature_knn(const FeatureKnn& search, CudaRuntime& runtime);

}  // namespace layerzoo
