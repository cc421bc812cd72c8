#include "common/torch.h"
#include "farthest_point_sample/farthest_point_sample.h"
#include "packed/binding.h"

namespace layerzoo {
namespace {

Tensor run(Call& call, const Tensor& points, const Batch& batch, int64_t start,
           const std::optional<Tensor>& starts, const Sizes& index_sizes, const Batch& samples,
           bool as_rows = false) {
  require(points.scalar_type() == wide_type(points), "float32 or float64 points");
  require(!starts || sizes_of(*starts) == Sizes{batch.clouds}, "starts of shape (B,)");
  require(samples.capacity >= 0 && batch.capacity >= 0, "sizes of 0 or more");
  require(batch.capacity <= kLongestCloudToSample, "clouds of at most two billion points");
  Tensor index = call.empty(index_sizes, ScalarType::Long);
  if (as_rows && samples.starts) torch::stable::fill_(index, -1);  // the counts may leave room
  farthest_point_sample({.dtype = dtype_of(points),
                         .points = call.input(points),
                         .dimensions = static_cast<int>(sizes_of(points).back()),
                         .batch = batch,
                         .start = start,
                         .starts = call.indices(starts),
                         .index = output<int64_t>(index),
                         .samples = samples,
                         .as_rows = as_rows},
                        call);
  return index;
}

Tensor sample_padded(Tensor points, int64_t count, int64_t start, std::optional<Tensor> starts,
                     std::optional<Tensor> lengths) {
  Call call(points);
  const Batch batch = call.padded_batch(points, lengths);
  const int64_t clouds = batch.clouds;
  return run(call, points, batch, start, starts, {clouds, count}, {clouds, count, clouds * count});
}

Tensor sample_packed(Tensor points, Tensor offsets, Tensor sample_offsets, int64_t total,
                     int64_t max_length, int64_t start, std::optional<Tensor> starts) {
  require(points.dim() == 2, "points of shape (N, D)");
  require(sizes_of(sample_offsets) == sizes_of(offsets), "as many sample_offsets as offsets");
  Call call(points);
  return run(call, points, call.packed_batch(points.size(0), offsets, max_length), start, starts,
             {total}, call.packed_batch(total, sample_offsets, total));
}

// `count` is that of each cloud or, with `sample_offsets`, the room for all samples.
Tensor sample_rows(Tensor points, Tensor offsets, int64_t count,
                   std::optional<Tensor> sample_offsets, int64_t start,
                   std::optional<Tensor> starts) {
  Call call(points);
  const Batch batch = checked_batch(call, points, offsets);
  const Batch samples = sample_offsets ? call.packed_batch(count, *sample_offsets, count)
                                       : Batch{batch.clouds, count, batch.clouds * count};
  require(samples.clouds == batch.clouds, "as many sample_offsets as offsets");
  return run(call, points, batch, start, starts, {samples.rows}, samples, true);
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("farthest_point_sample", TORCH_BOX(&sample_padded));
  library.impl("farthest_point_sample_packed", TORCH_BOX(&sample_packed));
  library.impl("farthest_point_sample_rows", TORCH_BOX(&sample_rows));
}

}  // namespace layerzoo
