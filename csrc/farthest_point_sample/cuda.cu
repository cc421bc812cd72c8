#include "farthest_point_sample/in_registers.cuh"
#include "farthest_point_sample/in_rounds.cuh"

namespace layerzoo {
namespace {

template <typename Real>
void sample_in_rounds(const Sampling& sampling, int shortest, CudaRuntime& runtime) {
  if (sampling.dimensions <= 3) {
    in_rounds::run<Real, SpatialPoint<Real>>(sampling, shortest, runtime);
  } else {
    in_rounds::run<Real, FeaturePoint<Real>>(sampling, shortest, runtime);
  }
}

}  // namespace

void farthest_point_sample(const Sampling& sampling, CudaRuntime& runtime) {
  if (sampling.clouds == 0) return;
  if (sampling.dtype == DType::kFloat64) return sample_in_rounds<double>(sampling, 0, runtime);
  if (sampling.dimensions > 3 || getenv("FPS_ROUNDS"))
    return sample_in_rounds<float>(sampling, 0, runtime);

  // Lengths are known on the device alone, so each kernel picks out its own clouds.
  in_registers::run(sampling, runtime);
  if (sampling.rows.capacity > in_registers::kMaxLength) {
    sample_in_rounds<float>(sampling, in_registers::kMaxLength + 1, runtime);
  }
}

}  // namespace layerzoo
