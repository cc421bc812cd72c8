#include <cmath>
#include <random>

#include "batch_vector/batch_vector.h"
#include "common/torch.h"
#include "ratio_sample/ratio_sample.h"

namespace layerzoo {
namespace {

using Optional = std::optional<Tensor>;

template <typename T>
std::vector<T> values_of(const Tensor& tensor, ScalarType type) {
  require(tensor.is_cpu() && tensor.dim() == 1 && tensor.numel() > 0 && tensor.is_contiguous() &&
              tensor.scalar_type() == type,
          "int64 offsets and float64 ratios, as contiguous vectors on the CPU");
  const T* values = static_cast<const T*>(tensor.const_data_ptr());
  return {values, values + tensor.numel()};
}

CloudOffsets clouds_of(Call& call, int64_t rows, const Optional& batch, int64_t batch_size,
                       const Optional& offsets) {
  if (offsets) {
    const auto given = values_of<int64_t>(*offsets, ScalarType::Long);
    require(
        given.front() == 0 && given.back() == rows && std::is_sorted(given.begin(), given.end()),
        "offsets that rise from 0 to the number of rows");
    return {given, nullptr};
  }
  require(!batch || sizes_of(*batch) == Sizes{rows}, "a batch of shape (N,)");
  CloudOffsets found = find_offsets({CloudNumbers{call.indices(batch), rows}, {}}, call)[0];
  if (batch && rows > 0 && batch_size >= 0) {
    require(found.clouds() <= batch_size, "fewer clouds: batch_size must be at least their number");
    found.on_host.resize(batch_size + 1, rows);
  }
  return found;
}

// Rounded in the points' type, as torch_cluster does.
int64_t share_of(int64_t length, double ratio, DType dtype) {
  require(ratio > 0 && ratio <= 1, "ratios above 0 and at most 1");
  const double share = dtype == DType::kFloat64
                           ? length * ratio
                           : static_cast<float>(length) * static_cast<float>(ratio);
  return std::min(length, static_cast<int64_t>(std::ceil(share)));
}

Tensor sample_by_ratio(Tensor points, Optional batch, int64_t batch_size, Optional offsets,
                       double ratio, Optional ratios, int64_t seed) {
  require(points.dim() == 2 && points.scalar_type() == wide_type(points),
          "float32 or float64 points of shape (N, D)");
  Call call(points);
  const DType dtype = dtype_of(points);
  const CloudOffsets found = clouds_of(call, points.size(0), batch, batch_size, offsets);
  const int64_t clouds = found.clouds();
  const auto shares = ratios ? values_of<double>(*ratios, ScalarType::Double) : std::vector{ratio};
  require(shares.size() == 1 || std::ssize(shares) == clouds, "one ratio, or one for each cloud");

  // One copy takes the offsets of the points and of the samples, and the starts, to the device.
  std::vector<int64_t> plan = found.on_host;
  plan.resize(3 * clouds + 2);
  int64_t *sample_offsets = plan.data() + clouds + 1, *starts = sample_offsets + clouds + 1;
  std::mt19937_64 random(seed);
  int64_t most_samples = 0;
  for (int64_t cloud = 0; cloud < clouds; ++cloud) {
    const int64_t length = found.length(cloud);
    const int64_t count = share_of(length, shares[cloud % shares.size()], dtype);
    sample_offsets[cloud + 1] = sample_offsets[cloud] + count;
    most_samples = std::max(most_samples, count);
    if (seed >= 0 && length > 0) starts[cloud] = random() % length;
  }
  const int64_t total = sample_offsets[clouds];
  const int64_t* on_device = to_device(plan, call);

  Tensor index = call.empty({total}, ScalarType::Long);
  const Sampling sampling{.dtype = dtype,
                          .points = call.input(points),
                          .dimensions = static_cast<int>(points.size(1)),
                          .batch = CloudOffsets{found.on_host, on_device}.batch(),
                          .starts = {on_device + 2 * (clouds + 1), true},
                          .index = output<int64_t>(index),
                          .samples = {clouds, most_samples, total, {on_device + clouds + 1, true}},
                          .as_rows = true};
  require(sampling.batch.capacity <= kLongestCloudToSample, "clouds of at most two billion points");
  farthest_point_sample(sampling, call);
  fill_empty_slots(sampling, call);
  return index;
}

}  // namespace

LZ_REGISTER(library) { library.impl("sample_by_ratio", TORCH_BOX(&sample_by_ratio)); }

}  // namespace layerzoo
