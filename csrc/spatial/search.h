// Exact neighbour search in up to eight dimensions, for knn, ball_query and the chamfer distance.
//
// Each query gets the k points of its own cloud that rank lowest among those strictly inside the
// radius, in order. Points rank by squared distance and then by index or, with `by_index`, by
// index alone. Spare slots hold index -1 and distance inf, as do the rows of queries that are
// padding or not finite. A point at a distance that is not finite is never found.
//
// Small problems are scanned. Large ones build a tree of bounding boxes first. A box's distance is
// rounded as a point's is, so it never exceeds that of a point inside, and both methods give the
// same result bit for bit.
#pragma once

#include <limits>

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

constexpr int kMaxSearchDimensions = 8;
constexpr int64_t kMaxSearchRows = 2'000'000'000;  // kernels number rows with int

enum class SearchMethod { kAuto, kScan, kTree };

struct Search {
  DType dtype;  // float32 or float64
  int dimensions;
  const void* query;   // (query_batch.rows, D)
  const void* points;  // (batch.rows, D)
  Batch query_batch;   // in both batches, clouds lie in order and don't overlap
  Batch batch;
  int64_t k;
  double radius = std::numeric_limits<double>::infinity();
  bool by_index = false;
  bool exclude_self = false;  // query i of a cloud skips its point i
  bool as_rows = false;       // indices count from the batch's first row, not from the cloud's
  SearchMethod method = SearchMethod::kAuto;
  int64_t* index;          // (query_batch.rows, k)
  void* squared_distance;  // (query_batch.rows, k)

  template <typename T>
  LZ_INLINE T squared_radius() const {
    return static_cast<T>(radius) * static_cast<T>(radius);
  }

  // Then the tree's order of the points is also a good order in which to answer the queries.
  bool queries_are_points() const {
    return query == points && query_batch.rows == batch.rows &&
           query_batch.starts.data == batch.starts.data &&
           query_batch.lengths.data == batch.lengths.data;
  }
};

void find_neighbors(const Search& search, CpuRuntime& runtime);
void find_neighbors(const Search& search, CudaRuntime& runtime);

// Calls body<T, D>(). Kernels exist for 3 and 8 dimensions, and fill missing axes with zeros.
template <typename Body>
void dispatch_space(const Search& search, Body&& body) {
  if (search.dimensions < 1 || search.dimensions > kMaxSearchDimensions) {
    throw std::invalid_argument("expected points of 1 to 8 dimensions");
  }
  if (search.batch.rows > kMaxSearchRows || search.query_batch.rows > kMaxSearchRows) {
    throw std::invalid_argument("expected at most two billion points in one search");
  }
  if (search.batch.clouds == 0 && search.query_batch.rows > 0) {
    throw std::invalid_argument("expected at least one cloud for the queries to be in");
  }
  const auto with_type = [&]<typename T>() {
    if (search.dimensions <= 3) {
      body.template operator()<T, 3>();
    } else {
      body.template operator()<T, kMaxSearchDimensions>();
    }
  };
  if (search.dtype == DType::kFloat64) {
    with_type.template operator()<double>();
  } else {
    with_type.template operator()<float>();
  }
}

}  // namespace layerzoo
