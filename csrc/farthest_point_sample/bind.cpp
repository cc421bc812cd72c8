#include "common/torch.h"
#include "farthest_point_sample/farthest_point_sample.h"

namespace layerzoo {
namespace {

Tensor run(Call& call, const Tensor& points, int64_t clouds, Spans rows, int64_t start,
           const std::optional<Tensor>& starts, const Sizes& index_sizes, Spans samples) {
  require(points.scalar_type() == wide_type(points), "float32 or float64 points");
  require(!starts || sizes_of(*starts) == Sizes{clouds}, "starts of shape (B,)");
  require(samples.capacity >= 0 && rows.capacity >= 0, "sizes of 0 or more");
  require(rows.capacity <= kLongestCloudToSample, "clouds of at most two billion points");
  Tensor index = call.empty(index_sizes, ScalarType::Long);
  farthest_point_sample({.dtype = dtype_of(points),
                         .points = call.input(points),
                         .clouds = clouds,
                         .dimensions = static_cast<int>(sizes_of(points).back()),
                         .rows = rows,
                         .start = start,
                         .starts = call.indices(starts),
                         .index = static_cast<int64_t*>(index.mutable_data_ptr()),
                         .samples = samples},
                        call);
  return index;
}

Tensor sample_padded(Tensor points, int64_t count, int64_t start, std::optional<Tensor> starts,
                     std::optional<Tensor> lengths) {
  Call call(points);
  const Batch batch = call.padded_batch(points, lengths);
  return run(call, points, batch.clouds, {batch.rows, batch.capacity, {}, batch.lengths}, start,
             starts, {batch.clouds, count}, {batch.clouds * count, count});
}

Tensor sample_packed(Tensor points, Tensor offsets, Tensor sample_offsets, int64_t total,
                     int64_t max_length, int64_t start, std::optional<Tensor> starts) {
  require(points.dim() == 2, "points of shape (N, D)");
  require(
      offsets.dim() == 1 && offsets.size(0) > 0 && sizes_of(sample_offsets) == sizes_of(offsets),
      "offsets and sample_offsets of shape (B + 1,)");
  Call call(points);
  const int64_t rows = points.size(0);
  return run(call, points, offsets.size(0) - 1,
             {rows, std::min(rows, max_length), call.indices(offsets)}, start, starts, {total},
             {total, total, call.indices(sample_offsets)});
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("farthest_point_sample", TORCH_BOX(&sample_padded));
  library.impl("farthest_point_sample_packed", TORCH_BOX(&sample_packed));
}

}  // namespace layerzoo
