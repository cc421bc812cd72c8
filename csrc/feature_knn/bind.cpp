#include "common/torch.h"
#include "feature_knn/feature_knn.h"
#include "packed/binding.h"

namespace layerzoo {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

Pair run(Call& call, const Tensor& query, const Tensor& points, const Batch& query_batch,
         const Batch& point_batch, int64_t k, bool exclude_self) {
  Sizes sizes = sizes_of(query);
  const int64_t dimensions = sizes.back();
  require(query.scalar_type() == points.scalar_type() && query_batch.clouds == point_batch.clouds &&
              dimensions == sizes_of(points).back(),
          "query and points of one dtype, batch size and width");
  require(k >= 0, "k of 0 or more");
  require(std::max({query_batch.capacity, point_batch.capacity, dimensions}) <= 2'000'000'000,
          "clouds of at most two billion points");
  sizes.back() = k;
  Tensor index = call.empty(sizes, ScalarType::Long),
         distance = call.empty(sizes, wide_type(query));
  if (index.numel() == 0) return {index, distance};

  // Kernels know a search of a cloud in itself by its pointers, so a strided one is copied once.
  const bool is_self = query.const_data_ptr() == points.const_data_ptr() &&
                       sizes_of(query) == sizes_of(points) &&
                       std::ranges::equal(query.strides(), points.strides());
  const void* query_data = call.input(query);
  feature_knn({.dtype = dtype_of(query),
               .query = query_data,
               .points = is_self ? query_data : call.input(points),
               .query_batch = query_batch,
               .point_batch = point_batch,
               .dimensions = static_cast<int>(dimensions),
               .k = k,
               .exclude_self = exclude_self,
               .index = output<int64_t>(index),
               .distance = output(distance)},
              call);
  return {index, distance};
}

Pair search_padded(Tensor query, Tensor points, int64_t k, std::optional<Tensor> query_lengths,
                   std::optional<Tensor> lengths, bool exclude_self) {
  Call call(query);
  const Batch query_batch = call.padded_batch(query, query_lengths, "query_lengths");
  return run(call, query, points, query_batch, call.padded_batch(points, lengths), k, exclude_self);
}

Pair search_rows(Tensor query, Tensor points, Tensor query_offsets, Tensor offsets, int64_t k,
                 bool exclude_self) {
  Call call(query);
  const auto [query_batch, batch] =
      checked_search_batches(call, query, points, query_offsets, offsets);
  return run(call, query, points, query_batch, batch, k, exclude_self);
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("feature_knn", TORCH_BOX(&search_padded));
  library.impl("feature_knn_rows", TORCH_BOX(&search_rows));
}

}  // namespace layerzoo
