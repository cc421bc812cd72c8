#pragma once

#include "batch_norm_act/batch_norm_act.h"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

// The standard normal distribution at z. GELU is z * below, and its slope below + z * density.
template <typename T>
struct Normal {
  using W = Wide<T>;
  W below, density;

  LZ_INLINE explicit Normal(W z) {
#ifdef __CUDA_ARCH__
    // With erf, a GPU computes for longer than it reads half types. This is formula 26.2.17 of
    // Abramowitz and Stegun, which is off by less than 7.5e-8.
    if constexpr (sizeof(T) == 2) {
      const float t = __fdividef(1, 1 + 0.2316419f * fabsf(z));
      density = 0.39894228f * __expf(-0.5f * z * z);
      const float series =
          0.31938153f +
          t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
      const float tail = density * t * series;
      below = z < 0 ? tail : 1 - tail;
      return;
    }
#endif
    below = W(0.5) * (1 + std::erf(z * W(0.70710678118654752)));
    density = W(0.39894228040143268) * std::exp(W(-0.5) * z * z);
  }
};

// `value` where `sign` is positive or NaN, and else `slope` times it, which for a slope of 0 is 0.
template <typename W>
LZ_INLINE W leak(W value, W sign, W slope) {
  return sign <= 0 ? (slope == 0 ? W{0} : value * slope) : value;
}

template <typename T, int V>
struct FetchedRow {
  Stored<T, V> x, residual, grad;
  bool is_counted;
};

// Loads what isn't null.
template <typename T, int V>
LZ_INLINE FetchedRow<T, V> fetch_row(const ActivatedRows& y, const void* residual, const void* grad,
                                     int64_t row, int64_t channel) {
  const int64_t offset = row * y.channels + channel;
  FetchedRow<T, V> fetched = {load<T, V>(y.x, offset), {}, {}, !y.counted || y.counted[row]};
  if (residual) fetched.residual = load<T, V>(residual, offset);
  if (grad) fetched.grad = load<T, V>(grad, offset);
  return fetched;
}

// The gradient before the activation.
template <typename T, int V>
LZ_INLINE Lanes<Wide<T>, V> gate(const ActivatedRows& y, const Affine<Wide<T>, V>& norm,
                                 const FetchedRow<T, V>& row) {
  Lanes<Wide<T>, V> gated;
  if (y.is_gelu) {
    LZ_EACH(i, V) {
      const Wide<T> z = norm.normalize(i, row.x[i]) + row.residual[i];
      const Normal<T> normal(z);
      const Wide<T> value = row.grad[i] * (normal.below + z * normal.density);
      gated[i] = row.grad[i] == 0 ? 0 : value;
    }
  } else {
    LZ_EACH(i, V) {
      const Wide<T> normalized = norm.normalize(i, row.x[i]), result = row.residual[i];
      gated[i] = leak(row.grad[i], y.residual ? result : normalized, norm.slope);
    }
  }
  return gated;
}

template <typename T, int V>
struct ActivationMoments : Step<T, V, 3, 8> {
  using W = Wide<T>;
  ActivatedRows y;
  Moments moments;

  // The pivot is the first counted row among probes spread over the batch.
  LZ_INLINE Lanes<W, V> prepare(int64_t channel) const {
    constexpr int kProbes = 64;
    Lanes<W, V> pivot = {};
    LZ_KEEP_LOOP
    for (int probe = 0; probe < kProbes; ++probe) {
      const auto row = fetch(probe * y.rows / kProbes, channel);
      if (!row.is_counted) continue;
      LZ_EACH(i, V) pivot[i] = as_pivot(row.x[i]);
      break;
    }
    return pivot;
  }
  LZ_INLINE FetchedRow<T, V> fetch(int64_t row, int64_t channel) const {
    return fetch_row<T, V>(y, nullptr, nullptr, row, channel);
  }
  LZ_INLINE void finish(const Lanes<W, V>& pivot, const FetchedRow<T, V>& fetched, int64_t row,
                        int64_t channel, Sums<W, V, 3>& sums) const {
    if (row == 0) leave_pivot(moments, channel, pivot);
    if (!fetched.is_counted) return;
    LZ_EACH(i, V) {
      const W centred = fetched.x[i] - pivot[i];
      sums[0][i] += centred;
      sums[1][i] += centred * centred;
      sums[2][i] += 1;
    }
  }
};

template <typename T, int V>
struct ActivationApply : Step<T, V, 0, 4> {
  using W = Wide<T>;
  ActivatedRows y;
  Norm norm;
  void* result;

  LZ_INLINE Affine<W, V> prepare(int64_t channel) const { return {norm, channel}; }
  LZ_INLINE FetchedRow<T, V> fetch(int64_t row, int64_t channel) const {
    return fetch_row<T, V>(y, y.residual, nullptr, row, channel);
  }
  LZ_INLINE void finish(const Affine<W, V>& affine, const FetchedRow<T, V>& fetched, int64_t row,
                        int64_t channel, Sums<W, V, 0>&) const {
    Lanes<W, V> z;
    LZ_EACH(i, V) z[i] = affine.normalize(i, fetched.x[i]) + fetched.residual[i];
    if (y.is_gelu) {
      LZ_EACH(i, V) z[i] *= Normal<T>(z[i]).below;
    } else {
      LZ_EACH(i, V) z[i] = leak(z[i], z[i], affine.slope);
    }
    store<T, V>(result, row * y.channels + channel, z);
  }
};

template <typename T, int V>
struct ActivationSums : Step<T, V, 2, 3> {
  using W = Wide<T>;
  ActivatedRows y;
  Norm norm;
  const void* grad;
  void* gated;

  LZ_INLINE Affine<W, V> prepare(int64_t channel) const { return {norm, channel}; }
  LZ_INLINE FetchedRow<T, V> fetch(int64_t row, int64_t channel) const {
    return fetch_row<T, V>(y, y.residual, grad, row, channel);
  }
  LZ_INLINE void finish(const Affine<W, V>& affine, const FetchedRow<T, V>& fetched, int64_t row,
                        int64_t channel, Sums<W, V, 2>& sums) const {
    const Lanes<W, V> before = gate(y, affine, fetched);
    LZ_EACH(i, V) {
      const W centred = fetched.x[i] - affine.mean[i];
      sums[0][i] += before[i];
      sums[1][i] += before[i] * (before[i] == 0 ? W{0} : centred);
    }
    if (gated) store<T, V>(gated, row * y.channels + channel, before);
  }
};

template <typename T, int V>
struct ActivationBackward : Step<T, V, 0, 4> {
  using W = Wide<T>;
  ActivatedRows y;
  Norm norm;
  const void* grad;
  NormSums batch_sums;
  void* grad_x;

  LZ_INLINE Gradient<W, V> prepare(int64_t channel) const { return {norm, batch_sums, channel}; }
  LZ_INLINE FetchedRow<T, V> fetch(int64_t row, int64_t channel) const {
    return fetch_row<T, V>(y, nullptr, grad, row, channel);
  }
  LZ_INLINE void finish(const Gradient<W, V>& gradient, const FetchedRow<T, V>& fetched,
                        int64_t row, int64_t channel, Sums<W, V, 0>&) const {
    Lanes<W, V> result = gate(y, gradient, fetched);
    LZ_EACH(i, V) result[i] *= gradient.scale[i];
    if (fetched.is_counted && batch_sums.bias) {
      LZ_EACH(i, V) result[i] += gradient.per_y[i] * fetched.x[i] + gradient.constant[i];
    }
    store<T, V>(grad_x, row * y.channels + channel, result);
  }
};

// As with_lanes, and with half as many for widths such as 36 and 252.
template <typename Body>
void with_row_lanes(const ActivatedRows& y, const Body& body) {
  dispatch(y.dtype, [&]<typename T>() {
    constexpr int kWidest = widest_lanes<T>();
    if (y.channels % kWidest == 0) return body.template operator()<T, kWidest>();
    if constexpr (kWidest == 8) {
      if (y.channels % 4 == 0) return body.template operator()<T, 4>();
    }
    body.template operator()<T, 1>();
  });
}

template <typename Runtime>
void ActivationSteps<Runtime>::moments(const ActivatedRows& y, const Moments& moments,
                                       Runtime& runtime) {
  with_row_lanes(y, [&]<typename T, int V>() {
    sweep(ActivationMoments<T, V>{{}, y, moments}, Extent{y.rows, y.channels}, runtime,
          MomentsTotal<Wide<T>>{moments, y.channels, 0});
  });
}

template <typename Runtime>
void ActivationSteps<Runtime>::apply(const ActivatedRows& y, const Norm& norm, void* result,
                                     Runtime& runtime) {
  with_row_lanes(y, [&]<typename T, int V>() {
    sweep(ActivationApply<T, V>{{}, y, norm, result}, Extent{y.rows, y.channels}, runtime);
  });
}

template <typename Runtime>
void ActivationSteps<Runtime>::sums(const ActivatedRows& y, const Norm& norm, const void* grad,
                                    void* gated, const NormSums& sums, Runtime& runtime) {
  with_row_lanes(y, [&]<typename T, int V>() {
    sweep(ActivationSums<T, V>{{}, y, norm, grad, gated}, Extent{y.rows, y.channels}, runtime,
          GradientTotal<Wide<T>>{norm, sums});
  });
}

template <typename Runtime>
void ActivationSteps<Runtime>::backward(const ActivatedRows& y, const Norm& norm, const void* grad,
                                        const NormSums& sums, void* grad_x, Runtime& runtime) {
  with_row_lanes(y, [&]<typename T, int V>() {
    sweep(ActivationBackward<T, V>{{}, y, norm, grad, sums, grad_x}, Extent{y.rows, y.channels},
          runtime);
  });
}

}  // namespace layerzoo::batch_norm
