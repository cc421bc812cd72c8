// The last step of a sum over rows: adding what each block left, in a fixed order.
#pragma once

#include "common/cuda.cuh"

namespace layerzoo {

template <int N>
__global__ void add_partials(const float* partials, int count, int channels, Pack<float*, N> sums) {
  __shared__ float per_warp[kWarp][kWarp + 1];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, columns = N * channels;
  const int first = blockIdx.x * kWarp;
  float total = 0;
  if (first + lane < columns) {
#pragma unroll 4
    for (int i = warp; i < count; i += kWarp)
      total += partials[int64_t{i} * columns + first + lane];
  }
  per_warp[warp][lane] = total;
  __syncthreads();
  total = warp_sum(per_warp[lane][warp]);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    const int channel = first + warp - n * channels;
    if (lane == 0 && channel >= 0 && channel < channels) sums[n][channel] = total;
  }
}

// (count, N, C) partial sums into N arrays of C.
template <int N>
void sum_columns(const float* partials, int count, int channels, Pack<float*, N> sums,
                 CudaRuntime& runtime) {
  launch(add_partials<N>, {ceil_div(N * channels, kWarp), kWarp * kWarp}, runtime, partials, count,
         channels, sums);
}

}  // namespace layerzoo
