#include "common/torch.h"
#include "farthest_point_sample/farthest_point_sample.h"

namespace layerzoo {
namespace {

Tensor run(Call& call, const Tensor& points, const Batch& batch, int64_t start,
           const std::optional<Tensor>& starts, const Sizes& index_sizes, const Batch& samples) {
  require(points.scalar_type() == wide_type(points), "float32 or float64 points");
  require(!starts || sizes_of(*starts) == Sizes{batch.clouds}, "starts of shape (B,)");
  require(samples.capacity >= 0 && batch.capacity >= 0, "sizes of 0 or more");
  require(batch.capacity <= kLongestCloudToSample, "clouds of at most two billion points");
  Tensor index = call.empty(index_sizes, ScalarType::Long);
  farthest_point_sample({.dtype = dtype_of(points),
                         .points = call.input(points),
                         .dimensions = static_cast<int>(sizes_of(points).back()),
                         .batch = batch,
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
  const int64_t clouds = batch.clouds;
  return run(call, points, batch, start, starts, {clouds, count}, {clouds, count, clouds * count});
}

Tensor steps_of(const Tensor& offsets) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(offsets), from(int64_t{1}), from(int64_t{0}), from(std::nullopt),
                          from(std::nullopt)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::diff", "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor sample_packed(Tensor points, Tensor offsets, Tensor sample_offsets, int64_t total,
                     int64_t max_length, int64_t start, std::optional<Tensor> starts) {
  require(points.dim() == 2, "points of shape (N, D)");
  require(
      offsets.dim() == 1 && offsets.size(0) > 0 && sizes_of(sample_offsets) == sizes_of(offsets),
      "offsets and sample_offsets of shape (B + 1,)");
  Call call(points);
  const int64_t clouds = offsets.size(0) - 1, rows = points.size(0);
  const Tensor lengths = steps_of(offsets), counts = steps_of(sample_offsets);
  return run(
      call, points,
      {clouds, std::min(rows, max_length), rows, call.indices(offsets), call.indices(lengths)},
      start, starts, {total},
      {clouds, total, total, call.indices(sample_offsets), call.indices(counts)});
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("farthest_point_sample", TORCH_BOX(&sample_padded));
  library.impl("farthest_point_sample_packed", TORCH_BOX(&sample_packed));
}

}  // namespace layerzoo
