#include "common/torch.h"
#include "feature_knn/feature_knn.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor> search(Tensor query, Tensor points, int64_t k,
                                  std::optional<Tensor> query_lengths,
                                  std::optional<Tensor> lengths, bool exclude_self) {
  Call call(query);
  const Batch query_batch = call.padded_batch(query, query_lengths, "query_lengths");
  const Batch point_batch = call.padded_batch(points, lengths);
  require(query.scalar_type() == points.scalar_type() && query.size(0) == points.size(0) &&
              query.size(2) == points.size(2),
          "query and points of one dtype, batch size and width");
  require(k >= 0, "k of 0 or more");
  require(std::max({query.size(1), points.size(1), points.size(2)}) <= 2'000'000'000,
          "clouds of at most two billion points");
  const Sizes sizes{query.size(0), query.size(1), k};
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
               .dimensions = static_cast<int>(query.size(2)),
               .k = k,
               .exclude_self = exclude_self,
               .index = output<int64_t>(index),
               .distance = output(distance)},
              call);
  return {index, distance};
}

}  // namespace

LZ_REGISTER(library) { library.impl("feature_knn", TORCH_BOX(&search)); }

}  // namespace layerzoo
