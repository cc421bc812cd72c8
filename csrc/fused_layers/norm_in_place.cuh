// A norm and its activation on rows of a half type as they arrive in shared memory, so that the
// activated rows are never stored.
#pragma once

#include "common/cuda.cuh"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

// It lies in shared memory too, since the kernels that use it have no registers to spare.
template <int kChannels>
struct alignas(16) SharedNorm {
  float mean[kChannels], scale[kChannels], shift[kChannels];

  // By the whole block.
  __device__ void read(const Norm& norm) {
    for (int channel = threadIdx.x; channel < kChannels; channel += blockDim.x) {
      const Affine<float, 1> own(norm, channel);
      mean[channel] = own.mean[0], scale[channel] = own.scale[0], shift[channel] = own.shift[0];
    }
    __syncthreads();
  }

  __device__ __forceinline__ Affine<float, 8> from(const Norm& norm, int channel) const {
    const auto means = load_pack<8>(mean + channel), scales = load_pack<8>(scale + channel),
               shifts = load_pack<8>(shift + channel);
    Affine<float, 8> eight(norm, channel);  // whose loads the compiler drops
    LZ_EACH(i, 8) eight.mean[i] = means[i], eight.scale[i] = scales[i], eight.shift[i] = shifts[i];
    return eight;
  }
};

template <typename T>
__device__ __forceinline__ Stored<T, 8> values_of(uint4 vector) {
  return {{vector.x, vector.y, vector.z, vector.w}};
}

template <typename T>
__device__ __forceinline__ uint4 activated(uint4 vector, const Affine<float, 8>& norm) {
  Stored<T, 8> values = values_of<T>(vector);
  Lanes<float, 8> result;
  LZ_EACH(i, 8) result[i] = norm.activate(i, values[i]);
  values.assign(result);
  return {values.words[0], values.words[1], values.words[2], values.words[3]};
}

}  // namespace layerzoo::batch_norm
