// The arithmetic that all steps share, and the form in which a step is written.
//
// A step is written once, for V channels of one item, and sweep_cpu.h or sweep.cuh runs it:
//   Number, kWidth   the type it computes in, and V
//   kSums            how many per-channel sums it takes over the items
//   kBatch           items whose loads a GPU thread issues before it uses the first
//   prepare(channel)                                 what is constant for those channels
//   fetch(item, channel)                             the item's loads
//   finish(constants, fetched, item, channel, sums)  the rest
// A sweep with sums ends by calling total(channel, sums) for each channel.
#pragma once

#include <cmath>

#include "norm_steps/lanes.h"
#include "norm_steps/norm.h"

namespace layerzoo::batch_norm {

struct Extent {
  int64_t items, channels;
  int64_t depth = 1;  // rows that an item reads, roughly
};

template <typename W, int V, int kRows>
struct Sums {
  Lanes<W, V> rows[kRows > 0 ? kRows : 1] = {};
  LZ_INLINE Lanes<W, V>& operator[](int i) { return rows[i]; }
};

template <typename T, int V, int kSumCount, int kItems = 1>
struct Step {
  using Number = Wide<T>;
  using Totals = Sums<Number, V, kSumCount>;
  static constexpr int kWidth = V, kSums = kSumCount, kBatch = kOnGpu && V > 1 ? kItems : 1;
};

struct Nothing {};

// For steps that loop over many rows an item, and batch those loads themselves.
template <typename T, int V, int kSumCount, int kRows>
struct LoopStep : Step<T, V, kSumCount> {
  static constexpr int kAhead = kOnGpu && V > 1 ? kRows : 1;
  LZ_INLINE Nothing fetch(int64_t, int64_t) const { return {}; }
};

template <typename T>
constexpr int widest_lanes() {
  return sizeof(T) == 8 ? 1 : kOnGpu ? 16 / sizeof(T) : 8;
}

// with_lanes(dtype, channels, [&]<typename T, int V>() { ... });
template <typename Body>
void with_lanes(DType dtype, int64_t channels, const Body& body) {
  dispatch(dtype, [&]<typename T>() {
    constexpr int kWidest = widest_lanes<T>();
    if (channels % kWidest == 0) {
      body.template operator()<T, kWidest>();
    } else {
      body.template operator()<T, 1>();
    }
  });
}

template <typename W>
LZ_INLINE W element(const void* array, int64_t offset) {
  return static_cast<const W*>(array)[offset];
}

template <typename W>
LZ_INLINE W inverse_deviation(const Norm& norm, int64_t channel) {
  const W variance = element<W>(norm.variance, channel) + W(norm.eps);
#ifdef __CUDA_ARCH__
  return rsqrt(variance);
#else
  return 1 / std::sqrt(variance);
#endif
}

// The norm as y * scale + shift, and its activation.
template <typename W, int V>
struct Affine {
  Lanes<W, V> mean, scale, shift;
  W slope;

  LZ_INLINE Affine(const Norm& norm, int64_t channel) : slope(norm.slope) {
    LZ_EACH(i, V) {
      const W weight = norm.weight ? element<W>(norm.weight, channel + i) : W{1};
      const W bias = norm.bias ? element<W>(norm.bias, channel + i) : W{0};
      mean[i] = element<W>(norm.mean, channel + i);
      scale[i] = weight * inverse_deviation<W>(norm, channel + i);
      shift[i] = bias - mean[i] * scale[i];
    }
  }

  LZ_INLINE W normalize(int i, W y) const { return y * scale[i] + shift[i]; }
  LZ_INLINE W gate(int i, W y) const { return normalize(i, y) > 0 ? W{1} : slope; }
  LZ_INLINE W activate(int i, W y) const { return normalize(i, y) * gate(i, y); }

  LZ_INLINE void add_to_sums(int i, W grad, W y, Sums<W, V, 2>& sums) const {
    const W gated = grad * gate(i, y);
    sums[0][i] += gated;
    sums[1][i] += gated * (y - mean[i]);
  }
};

// The gradient of y is scale * gated + per_y * y + constant; the last two pass through the moments.
template <typename W, int V>
struct Gradient : Affine<W, V> {
  Lanes<W, V> per_y = {}, constant = {};

  LZ_INLINE Gradient(const Norm& norm, const NormSums& sums, int64_t channel)
      : Affine<W, V>(norm, channel) {
    if (sums.bias == nullptr) return;
    const W count = element<W>(norm.count, 0), share = count > 0 ? -1 / count : 0;
    LZ_EACH(i, V) {
      per_y[i] = share * this->scale[i] * element<W>(sums.weight, channel + i) *
                 inverse_deviation<W>(norm, channel + i);
      constant[i] =
          share * this->scale[i] * element<W>(sums.bias, channel + i) - per_y[i] * this->mean[i];
    }
  }

  LZ_INLINE W of_y(int i, W grad, W y) const {
    return this->scale[i] * (grad * this->gate(i, y)) + (per_y[i] * y + constant[i]);
  }
};

// Moments are summed around one of the values, so that a large mean doesn't swamp the squares.
template <typename W>
LZ_INLINE W as_pivot(W value) {
  return value - value == 0 ? value : W{0};
}

template <typename W, int V>
struct Pooling {
  Lanes<W, V> pivot, direction;

  LZ_INLINE Pooling(const Lanes<W, V>& first, const void* weight, int64_t channel) {
    LZ_EACH(i, V) {
      const W scale = weight ? element<W>(weight, channel + i) : W{1};
      pivot[i] = as_pivot(first[i]);
      direction[i] = scale > 0 ? 1 : scale < 0 ? -1 : 0;
    }
  }
};

// One pass over a group: its extreme, and its sums around the pivot.
template <typename W, int V>
struct GroupScan {
  Lanes<W, V> best = {}, sum = {}, squares = {};
  Lanes<int, V> slot = {};
  int count = 0;

  template <typename Row>
  LZ_INLINE void add(const Row& row, int at, const Lanes<W, V>& pivot,
                     const Lanes<W, V>& direction) {
    const bool is_first = count++ == 0;
    LZ_EACH(i, V) {
      const W value = row[i], centred = value - pivot[i];
      const bool wins = is_first | ((value - best[i]) * direction[i] > 0);
      best[i] = wins ? value : best[i];
      slot[i] = wins ? at : slot[i];
      sum[i] += centred;
      squares[i] += centred * centred;
    }
  }

  // A NaN loses every comparison, but it shows in the squares.
  template <int kSums>
  LZ_INLINE void close(Sums<W, V, kSums>& sums) {
    LZ_EACH(i, V) {
      best[i] = squares[i] == squares[i] ? best[i] : squares[i];
      sums[0][i] += sum[i];
      sums[1][i] += squares[i];
    }
  }
};

// Turns sums around the pivot, which the step left in the mean's place, into moments.
template <typename W>
struct MomentsTotal {
  Moments to;
  int64_t channels, rows;

  // A third sum is the number of rows.
  template <int kSums>
  LZ_INLINE void operator()(int64_t channel, const double (&sums)[kSums]) const {
    const double count = kSums == 3 ? sums[kSums - 1] : rows;
    const double shift = count > 0 ? sums[0] / count : 0, spread = sums[1] - sums[0] * shift;
    const double squares = spread < 0 ? 0 : spread;
    W* moments = static_cast<W*>(to.batch);
    const W mean = count > 0 ? moments[channel] + shift : 0;
    const W unbiased = squares / (count > 1 ? count - 1 : 1);
    moments[channel] = mean;
    moments[kVariance * channels + channel] = squares / (count > 1 ? count : 1);
    moments[kUnbiasedVariance * channels + channel] = unbiased;
    moments[kCount * channels + channel] = count;
    if (to.running.mean == nullptr || count < 2) return;
    follow(static_cast<W*>(to.running.mean)[channel], mean);
    follow(static_cast<W*>(to.running.variance)[channel], unbiased);
    if (channel == 0) ++*to.running.batches;
  }

  LZ_INLINE void follow(W& running, W value) const {
    running = W(1 - to.running.momentum) * running + W(to.running.momentum) * value;
  }
};

template <typename W, int V>
LZ_INLINE void leave_pivot(const Moments& moments, int64_t channel, const Lanes<W, V>& pivot) {
  if (!moments.batch) return;
  LZ_EACH(i, V) static_cast<W*>(moments.batch)[channel + i] = pivot[i];
}

template <typename W>
struct GradientTotal {
  Norm norm;
  NormSums to;

  LZ_INLINE void operator()(int64_t channel, const double (&sums)[2]) const {
    static_cast<W*>(to.bias)[channel] = sums[0];
    static_cast<W*>(to.weight)[channel] = sums[1] * inverse_deviation<W>(norm, channel);
  }
};

template <typename W>
struct PlainTotal {
  W* result;
  int64_t channels;

  template <int kSums>
  LZ_INLINE void operator()(int64_t channel, const double (&sums)[kSums]) const {
    for (int row = 0; row < kSums; ++row) result[row * channels + channel] = sums[row];
  }
};

struct NoTotal {};

template <typename Total>
LZ_INLINE bool is_needed(const Total&) {
  return true;
}

template <typename W>
LZ_INLINE bool is_needed(const MomentsTotal<W>& total) {
  return total.to.batch != nullptr;
}

}  // namespace layerzoo::batch_norm
