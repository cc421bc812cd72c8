#include "eager_layers/ball_gradient.h"
#include "fused_layers/rows.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::eager_layers {
namespace {

using namespace batch_norm;

constexpr int V = 4;
using Four = Pack<float, V>;

// A point's row of sums holds `gated` for each channel, then the offset's three and a count.
LZ_INLINE int64_t point_stride(const Rows& y) { return y.channels + V; }

// The sums over all rows, with d = y - mean: gated, gated * d, and three of each that follows.
enum Sum { kGated, kGatedSpread, kGatedOffset, kSpreadOffset = 5, kOffset = 8, kSumCount = 11 };

template <typename T>
struct Constants {
  typename GatheredRows<T, V>::Constants source;
  Affine<float, V> norm;
};

// An item is a ball. Its spare slots repeat the first, so those share one atomic addition.
template <typename T>
struct SumBalls : LoopStep<T, V, kSumCount, 4> {
  using LoopStep<T, V, kSumCount, 4>::kAhead;
  BallGradient in;
  GatheredRows<T, V> source;
  float* per_point;  // null if there are no features

  __device__ Constants<T> prepare(int64_t channel) const {
    return {source.prepare(channel), {in.norm, channel}};
  }

  __device__ void add_to_point(float* cloud, int32_t point, int64_t channel, const Four& gated,
                               const Four& offset) const {
    if (point < 0) return;
    float* row = cloud + point * point_stride(in.y);
    atomic_add_pack(row + channel, gated);
    if (channel == 0) atomic_add_pack(row + in.y.channels, offset);
  }

  __device__ void finish(const Constants<T>& constants, Nothing, int64_t ball, int64_t channel,
                         Sums<float, V, kSumCount>& sums) const {
    const Rows& y = in.y;
    const int slots = in.slots;
    const int64_t start = ball * slots, cloud_start = source.per_cloud.quotient(start) * y.points;
    const int32_t* index = static_cast<const int32_t*>(y.index.data) + start;
    const float* offsets = static_cast<const float*>(y.offsets) + 3 * start;
    const T* x = static_cast<const T*>(y.x) + cloud_start * y.channels + channel;
    const T* grad = static_cast<const T*>(in.grad) + start * y.channels + channel;
    float* cloud = per_point + cloud_start * point_stride(y);
    const int32_t leader = per_point ? __ldg(index) : -1;
    Four leader_gated = {}, leader_offset = {};
    float offset_sum[3] = {};

    for (int first = 0; first < slots; first += kAhead) {
      int32_t point[kAhead];
      typename GatheredRows<T, V>::Row rows[kAhead] = {};
      Stored<T, V> upstream[kAhead];
      LZ_EACH(e, kAhead) {
        const int slot = first + e < slots ? first + e : first;
        point[e] = per_point ? __ldg(index + slot) : -1;
        upstream[e] = load<T, V>(grad, slot * y.channels);
        LZ_EACH(axis, 3) rows[e].offset[axis] = __ldg(offsets + 3 * slot + axis);
      }
      LZ_EACH(e, kAhead) {
        if (point[e] >= 0) rows[e].x = load<T, V>(x, point[e] * y.channels);
      }
      LZ_EACH(e, kAhead) {
        if (first + e >= slots) continue;
        const Four offset = {rows[e].offset[0], rows[e].offset[1], rows[e].offset[2], 1};
        Four gated;
        LZ_EACH(i, V) {
          const float value = rows[e].value(constants.source, i);
          const float spread = value - constants.norm.mean[i];
          gated[i] = upstream[e][i] * constants.norm.gate(i, value);
          sums[kGated][i] += gated[i];
          sums[kGatedSpread][i] += gated[i] * spread;
          LZ_EACH(axis, 3) {
            sums[kGatedOffset + axis][i] += gated[i] * offset[axis];
            sums[kSpreadOffset + axis][i] += spread * offset[axis];
          }
        }
        LZ_EACH(axis, 3) offset_sum[axis] += offset[axis];
        if (point[e] == leader) {
          LZ_EACH(i, V) leader_gated[i] += gated[i], leader_offset[i] += offset[i];
        } else {
          add_to_point(cloud, point[e], channel, gated, offset);
        }
      }
    }
    add_to_point(cloud, leader, channel, leader_gated, leader_offset);
    LZ_EACH(axis, 3) { LZ_EACH(i, V) sums[kOffset + axis][i] += offset_sum[axis]; }
  }
};

struct BallTotal {
  BallGradient in;

  __device__ void operator()(int64_t channel, const double (&sums)[kSumCount]) const {
    const float inverse = inverse_deviation<float>(in.norm, channel);
    const float of_bias = sums[kGated], of_weight = sums[kGatedSpread] * inverse;
    static_cast<float*>(in.of_norm.bias)[channel] = of_bias;
    static_cast<float*>(in.of_norm.weight)[channel] = of_weight;
    const double share = in.norm.count ? 1 / element<float>(in.norm.count, 0) : 0;
    const float scale = element<float>(in.norm.weight, channel) * inverse;
    LZ_EACH(axis, 3) {
      const double through_moments =
          of_weight * inverse * sums[kSpreadOffset + axis] + of_bias * sums[kOffset + axis];
      static_cast<float*>(in.of_offset_weight)[axis * in.y.channels + channel] =
          scale * (sums[kGatedOffset + axis] - share * through_moments);
    }
  }
};

template <typename T>
struct PointGradient : Step<T, V, 0, 4> {
  struct Constants {
    typename GatheredRows<T, V>::Constants source;
    Gradient<float, V> norm;
  };
  struct Fetched {
    Stored<T, V> x;
    Stored<float, V> gated, offset;
  };
  BallGradient in;
  GatheredRows<T, V> source;
  const float* per_point;

  __device__ Constants prepare(int64_t channel) const {
    return {source.prepare(channel), {in.norm, in.norm.count ? in.of_norm : NormSums{}, channel}};
  }
  __device__ Fetched fetch(int64_t point, int64_t channel) const {
    const int64_t row = point * point_stride(in.y);
    return {load<T, V>(in.y.x, point * in.y.channels + channel),
            load<float, V>(per_point, row + channel),
            load<float, V>(per_point, row + in.y.channels)};
  }
  __device__ void finish(const Constants& constants, const Fetched& own, int64_t point,
                         int64_t channel, Sums<float, V, 0>&) const {
    const float count = own.offset[3];
    Lanes<float, V> result = {};
    if (count > 0) {
      LZ_EACH(i, V) {
        float y = count * own.x[i];
        LZ_EACH(axis, 3) y += constants.source.weight[axis][i] * own.offset[axis];
        result[i] = constants.norm.scale[i] * own.gated[i] +
                    (constants.norm.per_y[i] * y + count * constants.norm.constant[i]);
      }
    }
    store<T, V>(in.of_x, point * in.y.channels + channel, result);
  }
};

}  // namespace

void one_pass_gradient(const BallGradient& in, CudaRuntime& runtime) {
  const Rows& y = in.y;
  const int64_t points = y.clouds * y.points;
  float* per_point = points > 0 ? runtime.scratch<float>(points * point_stride(y)) : nullptr;
  clear(per_point, points * point_stride(y) * sizeof(float), runtime);
  dispatch(y.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      const GatheredRows<T, V> source(y);
      sweep(SumBalls<T>{{}, in, source, per_point},
            Extent{y.clouds * y.rows / in.slots, y.channels, in.slots}, runtime, BallTotal{in});
      sweep(PointGradient<T>{{}, in, source, per_point}, Extent{points, y.channels}, runtime);
    }
  });
}

}  // namespace layerzoo::eager_layers
