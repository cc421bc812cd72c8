// A group of 4 to 32 lanes holds a row in registers, so each array is read once, and the backward
// pass finds the mean and variance again instead of storing them. Blocks stride over the rows. In
// that pass they leave partial sums for the parameters, which a second kernel adds in a fixed
// order.
#include "common/column_sums.cuh"
#include "common/rows.cuh"
#include "layer_norm/layer_norm.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 256, kWidth = 4, kPacks = 4, kValues = kWidth * kPacks;
constexpr int kForwardBlocks = 3;  // on a multiprocessor
static_assert(kWarp * kValues == kWidestLayerNorm);

int lanes_for(int channels) {
  int lanes = 4;
  while (lanes * kValues < channels) lanes *= 2;
  return lanes;
}

using Values = Pack<float, kValues>;

template <typename T>
using Stored = Pack<Pack<T, kWidth>, kPacks>;

// The channels of a row that one lane holds. Those that don't exist read as 0.
struct Slice {
  int lanes, first, channels;

  __device__ Slice(int lanes, int channels)
      : lanes(lanes), first((threadIdx.x & (lanes - 1)) * kWidth), channels(channels) {}

  __device__ int channel(int pack) const { return first + pack * lanes * kWidth; }
  __device__ bool has(int pack) const { return channel(pack) < channels; }

  // Apart from `widen`, so that all of a row's loads are under way before the first is needed.
  template <typename T>
  __device__ __forceinline__ Stored<T> load(const void* array, int64_t row, bool present) const {
    Stored<T> stored = {};
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (present && has(p)) {
        stored[p] = load_pack<kWidth>(static_cast<const T*>(array) + row * channels + channel(p));
      }
    }
    return stored;
  }

  template <typename T>
  __device__ __forceinline__ void store(void* array, int64_t row, const Values& values) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (!has(p)) continue;
      Pack<T, kWidth> pack;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pack[i] = static_cast<T>(values[p * kWidth + i]);
      store_pack(static_cast<T*>(array) + row * channels + channel(p), pack);
    }
  }

  __device__ __forceinline__ float mean(const Values& values) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) total += values[i];
    return warp_sum(total, lanes) / channels;
  }

  // Returns the factor that it applied after centring.
  __device__ __forceinline__ float standardize(Values& values, float eps) const {
    const float centre = mean(values);
    Values squares;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] = has(i / kWidth) ? values[i] - centre : 0;
      squares[i] = values[i] * values[i];
    }
    const float factor = rsqrtf(mean(squares) + eps);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= factor;
    return factor;
  }
};

template <typename T>
__device__ __forceinline__ Values widen(const Stored<T>& stored) {
  Values values;
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] = static_cast<float>(stored[i / kWidth][i % kWidth]);
  return values;
}

template <typename T>
__device__ __forceinline__ float scale_of(const LayerNorm& norm, int64_t row, bool present) {
  return present && norm.scale ? static_cast<float>(static_cast<const T*>(norm.scale)[row]) : 1.f;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    normalize(LayerNorm norm, LayerNormForward pass, int lanes) {
  const Slice slice(lanes, norm.channels);
  const Values weight = widen(slice.load<float>(norm.weight, 0, true));
  const Values bias = widen(slice.load<float>(pass.bias, 0, true));
  const int groups = kThreads / lanes, group = threadIdx.x / lanes;
  for (int64_t first = int64_t{blockIdx.x} * groups; first < norm.rows;
       first += int64_t{gridDim.x} * groups) {
    const int64_t row = first + group;
    const bool present = row < norm.rows;
    const auto input = slice.load<T>(norm.input, row, present);
    const auto branch = slice.load<T>(pass.branch, row, present && pass.branch);
    const auto residual = slice.load<T>(pass.residual, row, present && pass.residual);
    const float scale = scale_of<T>(norm, row, present);
    Values values = widen(input);
    if (pass.branch) {
      const Values added = widen(branch);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {  // rounded, as the backward pass will see it
        values[i] = static_cast<float>(static_cast<T>(fmaf(scale, added[i], values[i])));
      }
      if (present) slice.store<T>(pass.sum, row, values);
    }
    slice.standardize(values, norm.eps);
    const Values added = widen(residual);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = fmaf(values[i], weight[i], bias[i]) + added[i];
    if (present) slice.store<T>(pass.result, row, values);
  }
}

// Leaves (blocks, 2, C) `partials` of the weight's and the bias's gradients.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    differentiate(LayerNorm norm, LayerNormBackward pass, int lanes, float* partials) {
  const Slice slice(lanes, norm.channels);
  const int groups = kThreads / lanes, group = threadIdx.x / lanes;
  Values grad_weight = {}, grad_bias = {};
  for (int64_t first = int64_t{blockIdx.x} * groups; first < norm.rows;
       first += int64_t{gridDim.x} * groups) {
    const int64_t row = first + group;
    const bool present = row < norm.rows;
    const auto input = slice.load<T>(norm.input, row, present);
    const auto grad_result = slice.load<T>(pass.grad_result, row, present);
    const auto grad_sum = slice.load<T>(pass.grad_sum, row, present && pass.grad_sum);
    const float scale = scale_of<T>(norm, row, present);
    Values values = widen(input), grad = widen(grad_result), products;
    const float factor = slice.standardize(values, present ? norm.eps : 1.f);
    const Values weight = widen(slice.load<float>(norm.weight, 0, true));
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      grad_weight[i] = fmaf(grad[i], values[i], grad_weight[i]);
      grad_bias[i] += grad[i];
      grad[i] *= weight[i];
      products[i] = grad[i] * values[i];
    }
    const float level = slice.mean(grad), tilt = slice.mean(products);
    if (!present) continue;
    const Values added = widen(grad_sum);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      grad[i] = fmaf(factor, fmaf(-tilt, values[i], grad[i] - level), added[i]);
    }
    slice.store<T>(pass.grad_input, row, grad);
    if (!pass.grad_branch) continue;
#pragma unroll
    for (int i = 0; i < kValues; ++i) grad[i] *= scale;
    slice.store<T>(pass.grad_branch, row, grad);
  }

  __shared__ __align__(16) float per_group[2 * kThreads * kValues];  // (groups, 2, C)
  slice.store<float>(per_group, 2 * group, grad_weight);
  slice.store<float>(per_group, 2 * group + 1, grad_bias);
  __syncthreads();
  const int columns = 2 * norm.channels;
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    float total = 0;
    for (int g = 0; g < groups; ++g) total += per_group[g * columns + column];
    partials[blockIdx.x * columns + column] = total;
  }
}

template <typename Body>
void dispatch_narrow(DType dtype, const Body& body) {
  dispatch(dtype, [&]<typename T>() {
    if constexpr (!std::is_same_v<T, double>) body.template operator()<T>();
  });
}

}  // namespace

void layer_norm(const LayerNorm& norm, const LayerNormForward& pass, CudaRuntime& runtime) {
  const int lanes = lanes_for(norm.channels);
  const int64_t blocks =
      std::min<int64_t>(ceil_div(norm.rows * lanes, kThreads), kForwardBlocks * multiprocessors());
  dispatch_narrow(norm.dtype, [&]<typename T>() {
    launch(normalize<T>, {blocks, kThreads}, runtime, norm, pass, lanes);
  });
}

void layer_norm_backward(const LayerNorm& norm, const LayerNormBackward& pass,
                         CudaRuntime& runtime) {
  const int lanes = lanes_for(norm.channels);
  const int blocks =
      std::min<int64_t>(ceil_div(norm.rows * lanes, kThreads), 2 * multiprocessors());
  float* partials = runtime.scratch<float>(blocks * 2 * norm.channels);
  dispatch_narrow(norm.dtype, [&]<typename T>() {
    launch(differentiate<T>, {blocks, kThreads}, runtime, norm, pass, lanes, partials);
  });
  sum_columns<2>(partials, blocks, norm.channels, {pass.grad_weight, pass.grad_bias}, runtime);
}

}  // namespace layerzoo
