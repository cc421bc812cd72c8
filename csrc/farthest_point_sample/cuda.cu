#include "farthest_point_sample/in_registers.cuh"
#include "farthest_point_sample/in_rounds.cuh"
#include "spatial/tree.cuh"

namespace layerzoo {
namespace {

// Points in the order of the search tree make tight chunks, which most samples miss. Null where
// measuring every pair costs less than the sort, as timed on an H200 with LiDAR clouds.
const int* spatial_order(const Sampling& sampling, CudaRuntime& runtime) {
  const Batch& batch = sampling.batch;
  // One cloud of a packed batch may hold nearly all its rows.
  const double length = std::max<double>(typical_length(batch), batch.capacity / 100.0);
  const double pairs = length * sampling.samples.rows;
  if (pairs < 5e8 || sampling.dimensions == 0 || sampling.dimensions > kMaxSearchDimensions ||
      batch.rows > kMaxSearchRows) {
    return nullptr;
  }
  const Search search{.dtype = sampling.dtype,
                      .dimensions = sampling.dimensions,
                      .query = nullptr,
                      .points = sampling.points,
                      .query_batch = {},
                      .batch = batch};
  const int* order = nullptr;
  dispatch_space(search, [&]<typename Real, int kAxes>() {
    order = spatial::build_tree<Real, kAxes>(search, runtime).order;
  });
  return order;
}

template <typename Real>
void sample_in_rounds(const Sampling& sampling, int64_t shortest, CudaRuntime& runtime) {
  const int* order = spatial_order(sampling, runtime);
  const auto run = [&](in_rounds::Lengths lengths) {
    if (lengths.shortest > lengths.longest) return;
    if (sampling.dimensions <= 3) {
      in_rounds::run<Real, SpatialPoint<Real>>(sampling, lengths, order, runtime);
    } else {
      in_rounds::run<Real, FeaturePoint<Real>>(sampling, lengths, order, runtime);
    }
  };
  // Clouds near the mean length share the GPU. A much longer one gets all of it, after them.
  const int64_t capacity = sampling.batch.capacity, typical = typical_length(sampling.batch);
  const int64_t usual = std::min(4 * typical, capacity);
  run({shortest, usual, std::max(typical, shortest)});
  run({std::max(usual + 1, shortest), capacity, capacity});
}

}  // namespace

void farthest_point_sample(const Sampling& sampling, CudaRuntime& runtime) {
  if (sampling.batch.clouds == 0) return;
  if (sampling.dtype == DType::kFloat64) return sample_in_rounds<double>(sampling, 0, runtime);
  if (sampling.dimensions > 3) return sample_in_rounds<float>(sampling, 0, runtime);

  // Lengths are known on the device alone, so each kernel picks out its own clouds.
  in_registers::run(sampling, runtime);
  if (sampling.batch.capacity > in_registers::kMaxLength) {
    sample_in_rounds<float>(sampling, in_registers::kMaxLength + 1, runtime);
  }
}

}  // namespace layerzoo
