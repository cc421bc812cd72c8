// The arithmetic on one channel, which the CPU and CUDA kernels share.
//
// A fold turns each value into a State, merges states in any grouping, and finishes V channels at
// once. A spread loads a State for a segment, and makes each of its rows from that.
#pragma once

#include <bit>
#include <cmath>

#include "segments/segments.h"

namespace layerzoo {

// Writes value(0) to value(V - 1), on a GPU in one instruction: results are aligned.
template <int V, typename T, typename Value>
LZ_INLINE void store_results(T* destination, const Value& value) {
  struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Results {
    T values[V];
  } results;
  for (int v = 0; v < V; ++v) results.values[v] = value(v);
  if constexpr (V == 1) {
    *destination = results.values[0];
  } else {
    *reinterpret_cast<Results*>(destination) = results;
  }
}

template <typename T>
struct SumFold {
  using Value = T;
  using State = Wide<T>;
  SegmentSum task;

  LZ_INLINE State empty() const { return 0; }
  LZ_INLINE State of(Wide<T> value, int64_t) const { return value; }
  LZ_INLINE State merge(State a, State b) const { return a + b; }
  template <int V>
  LZ_INLINE void finish(const State* totals, int64_t length, int64_t at) const {
    const bool divides = task.is_mean && length > 1;
    store_results<V>(static_cast<T*>(task.folded) + at,
                     [&](int v) { return divides ? totals[v] / length : totals[v]; });
  }
};

template <typename T>
struct ExtremeFold {
  using Value = T;
  struct State {
    Wide<T> score;
    uint32_t row;  // all ones, which loses every tie, for none
  };
  SegmentExtreme task;

  LZ_INLINE State empty() const { return {-INFINITY, ~0u}; }
  LZ_INLINE State of(Wide<T> value, int64_t row) const {
    return {task.is_min ? -value : value, static_cast<uint32_t>(row)};
  }
  // NaN beats every number.
  LZ_INLINE State merge(State a, State b) const {
    const bool a_holds = (a.score >= b.score) | (a.score != a.score);
    const bool b_holds = (b.score >= a.score) | (b.score != b.score);
    const bool b_wins = b_holds & (!a_holds | (b.row < a.row));
    return {b_wins ? b.score : a.score, b_wins ? b.row : a.row};
  }
  template <int V>
  LZ_INLINE void finish(const State* best, int64_t length, int64_t at) const {
    store_results<V>(static_cast<T*>(task.folded) + at, [&](int v) {
      return length == 0 ? 0 : task.is_min ? -best[v].score : best[v].score;
    });
    store_results<V>(task.winners + at, [&](int v) { return static_cast<int32_t>(best[v].row); });
  }
};

// exp(x) for x <= 0 or NaN. The CPU's float version is written out, so that it becomes vector code.
LZ_INLINE double decay(double x) { return std::exp(x); }
LZ_INLINE float decay(float x) {
#ifdef __CUDACC__
  return std::exp(x);
#else
  constexpr float kRounder = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
  const float rounded = x * 1.44269504f + kRounder, halvings = rounded - kRounder;
  const float rest = x - halvings * 0.693359375f + halvings * 2.12194440e-4f;  // ln 2, in two parts
  float series = 1.0f / 5040;
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
  return x < -87 ? 0 : series * power;
#endif
}

template <typename W>
struct alignas(2 * sizeof(W)) ExpSum {
  W peak, total;  // the sum of exp(value - peak)
};

template <typename T>
struct ExpSumFold {
  using Value = T;
  using State = ExpSum<Wide<T>>;
  SegmentSoftmax task;
  State* sums;  // (B, C)

  LZ_INLINE State empty() const { return {-INFINITY, 0}; }
  LZ_INLINE State of(Wide<T> value, int64_t) const { return {value, 1}; }
  LZ_INLINE State merge(State a, State b) const {
    const bool rises = a.peak < b.peak;
    const Wide<T> gap = a.peak == b.peak ? 0 : -std::abs(a.peak - b.peak);  // both may be -inf
    const Wide<T> high = rises ? b.total : a.total, low = rises ? a.total : b.total;
    return {rises ? b.peak : a.peak, high + low * decay(gap)};
  }
  template <int V>
  LZ_INLINE void finish(const State* states, int64_t, int64_t at) const {
    store_results<V>(sums + at, [&](int v) { return states[v]; });
  }
};

template <typename T>
struct ShareSpread {
  using Value = T;
  struct State {
    Wide<T> peak, scale;
  };
  static constexpr bool kReadsValues = true;
  const T* values;
  const ExpSum<Wide<T>>* sums;
  T* results;

  LZ_INLINE State load(int64_t, int64_t at) const { return {sums[at].peak, 1 / sums[at].total}; }
  LZ_INLINE Wide<T> make(State state, Wide<T> value, int64_t) const {
    return decay(value - state.peak) * state.scale;
  }
};

template <typename T>
struct GradientSpread {
  using Value = T;
  struct State {
    Wide<T> value;
    int32_t winner;
  };
  static constexpr bool kReadsValues = false;
  SegmentSpread task;
  T* results;

  LZ_INLINE State load(int64_t length, int64_t at) const {
    const Wide<T> value = static_cast<const T*>(task.folded)[at];
    return {task.is_mean ? value / length : value, task.winners ? task.winners[at] : 0};
  }
  LZ_INLINE Wide<T> make(State state, Wide<T>, int64_t row) const {
    return (task.winners == nullptr) | (state.winner == static_cast<int32_t>(row)) ? state.value
                                                                                   : 0;
  }
};

// Defines the entry points of segments.h from a device's fold(...) and spread(...).
#define LZ_DEFINE_SEGMENT_OPS(Runtime)                                                          \
  void compute(const Segments& segments, const SegmentSum& task, Runtime& runtime) {            \
    dispatch(segments.dtype, [&]<typename T>() { fold(segments, SumFold<T>{task}, runtime); }); \
  }                                                                                             \
  void compute(const Segments& segments, const SegmentExtreme& task, Runtime& runtime) {        \
    dispatch(segments.dtype,                                                                    \
             [&]<typename T>() { fold(segments, ExtremeFold<T>{task}, runtime); });             \
  }                                                                                             \
  void compute(const Segments& segments, const SegmentSoftmax& task, Runtime& runtime) {        \
    dispatch(segments.dtype, [&]<typename T>() {                                                \
      auto* sums = runtime.scratch<ExpSum<Wide<T>>>(segments.count * segments.channels);        \
      fold(segments, ExpSumFold<T>{task, sums}, runtime);                                       \
      const auto* values = static_cast<const T*>(task.values);                                  \
      spread(segments, ShareSpread<T>{values, sums, static_cast<T*>(task.shares)}, runtime);    \
    });                                                                                         \
  }                                                                                             \
  void compute(const Segments& segments, const SegmentSpread& task, Runtime& runtime) {         \
    dispatch(segments.dtype, [&]<typename T>() {                                                \
      spread(segments, GradientSpread<T>{task, static_cast<T*>(task.spread)}, runtime);         \
    });                                                                                         \
  }

}  // namespace layerzoo
