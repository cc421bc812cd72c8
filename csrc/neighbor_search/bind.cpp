#include "common/torch.h"
#include "neighbor_search/distance_gradient.h"
#include "neighbor_search/narrow.h"
#include "packed/binding.h"
#include "spatial/search.h"

namespace layerzoo {
namespace {

using Lengths = std::optional<Tensor>;
using Pair = std::tuple<Tensor, Tensor>;

SearchMethod method_named(const std::string& name) {
  if (name == "scan") return SearchMethod::kScan;
  if (name == "tree") return SearchMethod::kTree;
  require(name == "auto", "a method of 'auto', 'scan' or 'tree'");
  return SearchMethod::kAuto;
}

// Completes `search` with the tensors, and runs it.
Pair run(Search search, Call& call, const Tensor& query, const Tensor& points,
         const std::string& method) {
  const ScalarType type = wide_type(points);
  Sizes sizes = sizes_of(query);
  require(query.scalar_type() == type && points.scalar_type() == type,
          "query and points both of float32 or both of float64");
  require(sizes.back() == sizes_of(points).back() && sizes.back() <= kMaxSearchDimensions,
          "query and points of the same 1 to 8 dimensions");
  require(search.query_batch.clouds == search.batch.clouds, "as many query clouds as point clouds");
  require(search.k >= 0, "k of 0 or more");
  search.dtype = dtype_of(points);
  search.dimensions = static_cast<int>(sizes.back());
  search.query = call.input(query);
  search.points = call.input(points);
  search.method = method_named(method);
  sizes.back() = search.k;
  Tensor index = call.empty(sizes, ScalarType::Long), squared_distance = call.empty(sizes, type);
  search.index = output<int64_t>(index);
  search.squared_distance = output(squared_distance);
  find_neighbors(search, call);
  return {index, squared_distance};
}

Pair knn(Tensor query, Tensor points, int64_t k, Lengths query_lengths, Lengths lengths,
         bool exclude_self, std::string method) {
  Call call(query);
  return run({.query_batch = call.padded_batch(query, query_lengths, "query_lengths"),
              .batch = call.padded_batch(points, lengths),
              .k = k,
              .exclude_self = exclude_self},
             call, query, points, method);
}

Pair ball_query(Tensor query, Tensor points, double radius, int64_t k, bool by_index,
                Lengths query_lengths, Lengths lengths, std::string method) {
  Call call(query);
  return run({.query_batch = call.padded_batch(query, query_lengths, "query_lengths"),
              .batch = call.padded_batch(points, lengths),
              .k = k,
              .radius = radius,
              .by_index = by_index},
             call, query, points, method);
}

Pair search_packed(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets,
                   int64_t max_length, double radius, int64_t k, bool by_index, bool exclude_self,
                   std::string method) {
  require(query.dim() == 2 && points.dim() == 2, "query and points of shape (N, D)");
  Call call(query);
  return run({.query_batch = call.packed_batch(query.size(0), query_offsets, query.size(0)),
              .batch = call.packed_batch(points.size(0), offsets, max_length),
              .k = k,
              .radius = radius,
              .by_index = by_index,
              .exclude_self = exclude_self},
             call, query, points, method);
}

Pair search_rows(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets, double radius,
                 int64_t k, bool by_index, bool exclude_self, std::string method) {
  Call call(query);
  const auto [query_batch, batch] =
      checked_search_batches(call, query, points, query_offsets, offsets);
  return run({.query_batch = query_batch,
              .batch = batch,
              .k = k,
              .radius = radius,
              .by_index = by_index,
              .exclude_self = exclude_self,
              .as_rows = true},
             call, query, points, method);
}

std::tuple<Tensor, Tensor, Tensor> search_int32(Tensor query, Tensor points, double radius,
                                                int64_t k, bool by_index, bool root) {
  const auto [index, distance] = ball_query(query, points, radius, k, by_index, {}, {}, "auto");
  Call call(query);
  Tensor narrow = call.empty(sizes_of(index), ScalarType::Int);
  narrow_neighbors({.dtype = dtype_of(distance),
                    .slots = index.numel(),
                    .k = k,
                    .repeat_first = by_index,
                    .index = call.input<int64_t>(index),
                    .narrow = output<int32_t>(narrow),
                    .rooted = root ? output(distance) : nullptr},
                   call);
  return {index, distance, narrow};
}

Tensor neighbor_distance(Tensor, Tensor, Tensor, Tensor squared_distance) {
  return torch::stable::clone(squared_distance);
}

Pair neighbor_distance_backward(Tensor grad, Tensor query, Tensor points, Tensor index) {
  require(index.dim() == 3 && points.dim() == 3,
          "index of shape (B, M, k) and points of (B, N, D)");
  Call call(grad);
  const ScalarType type = wide_type(points);
  const int64_t clouds = index.size(0), queries = index.size(1), dimensions = points.size(2);
  const Sizes query_sizes{clouds, queries, dimensions}, sizes{clouds, points.size(1), dimensions};
  Tensor query_grad = call.empty(query_sizes, type), points_grad = call.empty(sizes, type);
  distance_gradient({.dtype = dtype_of(points),
                     .clouds = clouds,
                     .queries = queries,
                     .length = points.size(1),
                     .k = index.size(2),
                     .dimensions = dimensions,
                     .grad = call.input(grad, type, sizes_of(index)),
                     .query = call.input(query, type, query_sizes),
                     .points = call.input(points, type, sizes),
                     .index = call.indices(index),
                     .query_grad = output(query_grad),
                     .points_grad = output(points_grad)},
                    call);
  return {query_grad, points_grad};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("knn", TORCH_BOX(&knn));
  library.impl("ball_query", TORCH_BOX(&ball_query));
  library.impl("search_packed", TORCH_BOX(&search_packed));
  library.impl("search_rows", TORCH_BOX(&search_rows));
  library.impl("search_int32", TORCH_BOX(&search_int32));
  library.impl("neighbor_distance", TORCH_BOX(&neighbor_distance));
  library.impl("neighbor_distance_backward", TORCH_BOX(&neighbor_distance_backward));
}

}  // namespace layerzoo
