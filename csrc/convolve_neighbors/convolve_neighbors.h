// convolve_neighbors is a neighbour fill and a matrix product in one:
//
//   out[i] = bias + sum over k of features[index[i, k]] @ weight[k]
//
// with features (P, C), index (Q, K) and weight (K, C, N). The gradient of the features is the same
// sum over the transposed table, so only the weight's gradient has kernels of its own.
#pragma once

#include <cmath>

#include "common/errors.h"
#include "common/runtime.h"
#include "variants/variants.h"

namespace layerzoo {

// Parameters keep their own dtype, which saves a cast of each under autocast.
struct Parameter {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <typename W>
  LZ_INLINE W at(int64_t i, W if_absent = 0) const {
    if (!data) return if_absent;
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
    if (dtype == DType::kFloat64) return static_cast<W>(static_cast<const double*>(data)[i]);
    if (dtype == DType::kFloat16) return static_cast<float>(static_cast<const Half*>(data)[i]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[i]);
  }
};

// What happens to a sum on its way out: a bias, BatchNorm with fixed statistics, a residual and a
// leaky ReLU. Each is optional.
struct Epilogue {
  Parameter bias, mean, variance, gain, offset;
  double epsilon = 0;
  const void* residual = nullptr;  // (Q, N)
  double negative_slope = 1;

  // The first two, as sum * scale + shift.
  template <typename W>
  LZ_INLINE void fold(int64_t channel, W& scale, W& shift) const {
    scale = gain.at<W>(channel, 1) / std::sqrt(variance.at<W>(channel, 1) + W(epsilon));
    shift = (bias.at<W>(channel) - mean.at<W>(channel)) * scale + offset.at<W>(channel);
  }
};

template <typename W>
LZ_INLINE W leaky_relu(W value, W slope) {
  return value < 0 ? (slope == 0 ? 0 : value * slope) : value;
}

struct Convolution {
  DType dtype;  // of the features, the residual and the result
  bool tf32;    // whether float32 may be multiplied as TF32
  int64_t rows, slots, sources, in_channels, out_channels;  // Q, K, P, C, N
  const int* index;
  const int* links;  // null, or (P * K + 1,): the chains of a transposed table
  const int* order;  // null, or (Q,): the rows, with like ones together
  bool mirrored;     // whether slot k takes weight K - 1 - k
  const void* features;
  Parameter weight;
  int64_t weight_strides[3];
  Epilogue epilogue;
  void* out;

  LZ_INLINE int64_t weight_place(int64_t slot, int64_t in_channel, int64_t out_channel) const {
    return (mirrored ? slots - 1 - slot : slot) * weight_strides[0] +
           in_channel * weight_strides[1] + out_channel * weight_strides[2];
  }
};

void convolve_neighbors(const Convolution& job, CpuRuntime& runtime);
void convolve_neighbors(const Convolution& job, CudaRuntime& runtime);

// out[k] = sum over i of outer(features[index[i, k]], grads[i]), always in a fixed order.
// `transposed` swaps the two roles: outer(features[i], grads[index[i, k]]).
struct WeightGradient {
  DType dtype;
  bool tf32, transposed;
  bool is_wide;  // whether the result keeps the type that it was summed in
  int64_t rows, slots, sources, in_channels, out_channels;
  const int* index;
  const int* pairs;  // (K, 1 + Q, 2), as list_pairs writes them; a GPU reads these alone
  const void* features;
  const void* grads;
  void* out;  // (K, C, N)

  template <typename T>
  LZ_INLINE void write(int64_t i, Wide<T> sum) const {
    if (is_wide) {
      static_cast<Wide<T>*>(out)[i] = sum;
    } else {
      static_cast<T*>(out)[i] = static_cast<T>(sum);
    }
  }
};

void weight_gradient(const WeightGradient& job, CpuRuntime& runtime);
void weight_gradient(const WeightGradient& job, CudaRuntime& runtime);

}  // namespace layerzoo
