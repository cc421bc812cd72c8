// The steps of OffsetMax. An item is a point.
#pragma once

#include "common/errors.h"
#include "fused_layers/fused_layers.h"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

template <typename T, int V>
struct MaxOverOffsets : LoopStep<T, V, 0, 4> {
  using W = Wide<T>;
  using LoopStep<T, V, 0, 4>::kAhead;
  struct Weights {
    Lanes<W, V> axes[3];
  };
  Neighborhoods in;
  Divisor per_cloud;
  const void *features, *weight;
  void* largest;
  int32_t* winners;

  LZ_INLINE Weights prepare(int64_t channel) const {
    Weights weights;
    LZ_EACH(axis, 3) {
      LZ_EACH(i, V) weights.axes[axis][i] = element<W>(weight, (channel + i) * 3 + axis);
    }
    return weights;
  }

  LZ_INLINE void finish(const Weights& weights, Nothing, int64_t point, int64_t channel,
                        Sums<W, V, 0>&) const {
    const int64_t start = per_cloud.quotient(point) * in.points;
    const W* coordinates = static_cast<const W*>(in.coordinates);
    const int slots = in.slots;
    Lanes<W, V> best = {};
    Lanes<int, V> winner;
    LZ_EACH(i, V) winner[i] = -1;
    int64_t stray = -1;  // checked after the loop, where an assertion costs no registers
    for (int first = 0; first < slots; first += kAhead) {
      bool is_point[kAhead];
      Stored<T, V> rows[kAhead];
      W offsets[kAhead][3];
      LZ_EACH(e, kAhead) {
        const int64_t neighbor =
            whole_index(in.index, point * slots + (first + e < slots ? first + e : first));
        const bool fits = static_cast<uint64_t>(neighbor) < static_cast<uint64_t>(in.points);
        if (!fits && neighbor != -1) stray = neighbor;
        is_point[e] = fits && first + e < slots;
        const int64_t row = fits ? start + neighbor : point;
        rows[e] = load<T, V>(features, row * in.channels + channel);
        LZ_EACH(axis, 3) {
          offsets[e][axis] = coordinates[3 * row + axis] - coordinates[3 * point + axis];
        }
      }
      LZ_EACH(e, kAhead) {
        if (!is_point[e]) continue;
        LZ_EACH(i, V) {
          const W value = rows[e][i] + weights.axes[0][i] * offsets[e][0] +
                          weights.axes[1][i] * offsets[e][1] + weights.axes[2][i] * offsets[e][2];
          const bool wins = (winner[i] < 0) | ((best[i] == best[i]) & !(value <= best[i]));
          best[i] = wins ? value : best[i];
          winner[i] = wins ? first + e : winner[i];
        }
      }
    }
    checked_index(stray, in.points);
    store<T, V>(largest, point * in.channels + channel, best);
    store<int32_t, V>(winners, point * in.channels + channel, winner);
  }
};

template <typename T>
struct OffsetWeightGradient : Step<T, 1, 3> {
  using W = Wide<T>;
  static constexpr int kBatch = kOnGpu ? 4 : 1;
  struct Fetched {
    W grad, offset[3];
    bool has_winner;
  };
  Neighborhoods in;
  Divisor per_cloud;
  const void* grad;
  const int32_t* winners;

  LZ_INLINE Nothing prepare(int64_t) const { return {}; }
  LZ_INLINE Fetched fetch(int64_t point, int64_t channel) const {
    const W* coordinates = static_cast<const W*>(in.coordinates);
    const uint32_t slot = winners[point * in.channels + channel];
    const uint32_t neighbor = slot < in.slots ? low_word(in.index, point * in.slots + slot) : -1;
    const bool has_winner = neighbor < in.points;
    const int64_t row = has_winner ? per_cloud.quotient(point) * in.points + neighbor : point;
    Fetched fetched = {load<T, 1>(grad, point * in.channels + channel)[0], {}, has_winner};
    LZ_EACH(axis, 3) {
      fetched.offset[axis] = coordinates[3 * row + axis] - coordinates[3 * point + axis];
    }
    return fetched;
  }
  LZ_INLINE void finish(Nothing, const Fetched& won, int64_t, int64_t, Sums<W, 1, 3>& sums) const {
    if (!won.has_winner) return;
    LZ_EACH(axis, 3) sums[axis][0] += won.grad * won.offset[axis];
  }
};

template <typename Runtime>
void OffsetMax<Runtime>::forward(const Neighborhoods& in, const void* features, const void* weight,
                                 void* largest, int32_t* winners, Runtime& runtime) {
  with_lanes(in.dtype, in.channels, [&]<typename T, int V>() {
    sweep(MaxOverOffsets<T, V>{{}, in, Divisor(in.points), features, weight, largest, winners},
          Extent{in.clouds * in.points, in.channels, in.slots + 1}, runtime);
  });
}

template <typename Runtime>
void OffsetMax<Runtime>::weight_gradient(const Neighborhoods& in, const void* grad,
                                         const int32_t* winners, void* result, Runtime& runtime) {
  dispatch(in.dtype, [&]<typename T>() {
    sweep(OffsetWeightGradient<T>{{}, in, Divisor(in.points), grad, winners},
          Extent{in.clouds * in.points, in.channels}, runtime,
          PlainTotal<Wide<T>>{static_cast<Wide<T>*>(result), in.channels});
  });
}

}  // namespace layerzoo::batch_norm
