// The steps over a graph's edges. An item is a point, and no edge is ever stored.
//
// The gradient of an edge is linear in u[j] + v[i], plus a term where it won the max. So that of v
// follows from each point's summary, and that of u from one pass over the reversed graph.
#pragma once

#include "common/errors.h"
#include "fused_layers/cached_edges.h"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

// Slot `slot` of point `point` names the point in whose list this stands.
struct alignas(8) Reader {
  int32_t point, slot;
};

struct ReversedGraph {
  const uint64_t* ends;   // (B, N): where each point's list ends among its cloud's readers
  const Reader* readers;  // (B, N * K)
};

ReversedGraph reverse(const Edges& y, const int64_t* order, CpuRuntime& runtime);
ReversedGraph reverse(const Edges& y, const int64_t* order, CudaRuntime& runtime);

template <typename T, int V>
struct EdgeMoments : LoopStep<T, V, 3, 4> {
  using W = Wide<T>;
  using LoopStep<T, V, 3, 4>::kAhead;
  Edges y;
  Divisor per_cloud;
  const void* weight;
  Moments moments;
  EdgeSummary summary;

  // The pivot is the first edge found by probes spread over the batch, which may be padded.
  LZ_INLINE Pooling<W, V> prepare(int64_t channel) const {
    constexpr int kProbes = 64;
    int64_t point = 0, neighbor = 0;
    LZ_KEEP_LOOP
    for (int probe = 0; probe < kProbes; ++probe) {
      const int64_t at = probe * y.clouds * y.points / kProbes;
      const int64_t found = y.index[at * y.slots + probe % static_cast<int>(y.slots)];
      if (found < 0 || found >= y.points) continue;
      point = at, neighbor = per_cloud.quotient(at) * y.points + found;
      break;
    }
    const auto u = load<T, V>(y.uv, 2 * neighbor * y.channels + channel);
    const auto v = own_term(point, channel);
    Lanes<W, V> edge;
    LZ_EACH(i, V) edge[i] = u[i] + v[i];
    return {edge, weight, channel};
  }

  LZ_INLINE const T* cloud_of(int64_t point) const {
    return static_cast<const T*>(y.uv) + per_cloud.quotient(point) * y.points * 2 * y.channels;
  }
  LZ_INLINE Stored<T, V> own_term(int64_t point, int64_t channel) const {
    return load<T, V>(y.uv, (2 * point + 1) * y.channels + channel);
  }
  LZ_INLINE Lanes<W, V> pivot_for_neighbors(const Pooling<W, V>& pooling,
                                            const Stored<T, V>& v) const {
    Lanes<W, V> pivot;
    LZ_EACH(i, V) pivot[i] = pooling.pivot[i] - v[i];
    return pivot;
  }

  LZ_INLINE void finish(const Pooling<W, V>& pooling, Nothing, int64_t point, int64_t channel,
                        Sums<W, V, 3>& sums) const {
    const int64_t stride = 2 * y.channels;
    const T* cloud = cloud_of(point);
    const auto v = own_term(point, channel);
    const Lanes<W, V> pivot = pivot_for_neighbors(pooling, v);

    GroupScan<W, V> scan;
    const int slots = y.slots;
    int64_t stray = -1;  // checked after the loop, where an assertion costs no registers
    for (int first = 0; first < slots; first += kAhead) {
      int64_t neighbor[kAhead];
      bool is_point[kAhead];
      Stored<T, V> u[kAhead];
      LZ_EACH(i, kAhead) {
        neighbor[i] = whole_index(y.index, point * slots + (first + i < slots ? first + i : first));
      }
      LZ_EACH(i, kAhead) {
        const bool fits = static_cast<uint64_t>(neighbor[i]) < static_cast<uint64_t>(y.points);
        if (!fits && neighbor[i] != -1) stray = neighbor[i];
        is_point[i] = fits && first + i < slots;
        u[i] =
            load<T, V>(cloud, (fits ? static_cast<uint32_t>(neighbor[i]) : 0) * stride + channel);
      }
      LZ_EACH(i, kAhead) {
        if (is_point[i]) scan.add(u[i], first + i, pivot, pooling.direction);
      }
    }
    checked_index(stray, y.points);
    summarize(pooling, scan, v, point, channel, sums);
  }

  LZ_INLINE void summarize(const Pooling<W, V>& pooling, GroupScan<W, V>& scan,
                           const Stored<T, V>& v, int64_t point, int64_t channel,
                           Sums<W, V, 3>& sums) const {
    scan.close(sums);
    Lanes<W, V> best = {}, mean = {};
    if (scan.count > 0) {
      const W share = W{1} / scan.count;
      LZ_EACH(i, V) {
        best[i] = scan.best[i] + v[i];
        mean[i] = scan.sum[i] * share + pooling.pivot[i];
        sums[2][i] += scan.count;
      }
    }
    const int64_t offset = point * y.channels + channel;
    store<T, V>(summary.best, offset, best);
    store<T, V>(summary.mean, offset, mean);
    store<int16_t, V>(summary.slot, offset, scan.slot);
    if (channel == 0) summary.degree[point] = scan.count;
    if (point == 0) leave_pivot(moments, channel, pooling.pivot);
  }
};

// Writes the gradient of v, and the gradient before the activation for the next pass.
template <typename T, int V>
struct OwnGradient : Step<T, V, 0, 2> {
  using W = Wide<T>;
  struct Fetched {
    Stored<T, V> grad, best, mean;
    int32_t degree;
  };
  int64_t channels;
  EdgeSummary summary;
  Norm norm;
  const void* grad;
  NormSums batch_sums;
  void *gated, *grad_uv;

  LZ_INLINE Gradient<W, V> prepare(int64_t channel) const { return {norm, batch_sums, channel}; }
  LZ_INLINE Fetched fetch(int64_t point, int64_t channel) const {
    const int64_t offset = point * channels + channel;
    return {load<T, V>(grad, offset), load<T, V>(summary.best, offset),
            load<T, V>(summary.mean, offset), summary.degree[point]};
  }
  LZ_INLINE void finish(const Gradient<W, V>& gradient, const Fetched& row, int64_t point,
                        int64_t channel, Sums<W, V, 0>&) const {
    store<T, V>(gated, point * channels + channel, write_own(gradient, row, point, channel));
  }
  LZ_INLINE Lanes<W, V> write_own(const Gradient<W, V>& gradient, const Fetched& row, int64_t point,
                                  int64_t channel) const {
    Lanes<W, V> before = {}, of_v = {};
    if (row.degree > 0) {
      LZ_EACH(i, V) {
        before[i] = row.grad[i] * gradient.gate(i, row.best[i]);
        of_v[i] = gradient.scale[i] * before[i] +
                  row.degree * (gradient.per_y[i] * row.mean[i] + gradient.constant[i]);
      }
    }
    store<T, V>(grad_uv, (2 * point + 1) * channels + channel, of_v);
    return before;
  }
};

// Writes the gradient of u.
template <typename T, int V>
struct NeighborGradient : LoopStep<T, V, 0, 4> {
  using W = Wide<T>;
  using LoopStep<T, V, 0, 4>::kAhead;
  Edges y;
  Divisor per_cloud;
  ReversedGraph graph;
  Norm norm;
  const int16_t* slot;
  const void* gated;
  NormSums batch_sums;
  void* grad_uv;

  LZ_INLINE Gradient<W, V> prepare(int64_t channel) const { return {norm, batch_sums, channel}; }

  LZ_INLINE void finish(const Gradient<W, V>& gradient, Nothing, int64_t point, int64_t channel,
                        Sums<W, V, 0>&) const {
    const int64_t cloud_start = per_cloud.quotient(point) * y.points;
    const int64_t begin = point > cloud_start ? graph.ends[point - 1] : 0, end = graph.ends[point];
    const Reader* readers = graph.readers + cloud_start * y.slots;
    const auto u = load<T, V>(y.uv, 2 * point * y.channels + channel);

    Lanes<W, V> won = {}, sum_v = {};
    for (int64_t first = begin; first < end; first += kAhead) {
      Reader reader[kAhead];
      Stored<T, V> v[kAhead], before[kAhead];
      Stored<int16_t, V> winner[kAhead];
      LZ_EACH(e, kAhead) reader[e] = readers[first + e < end ? first + e : first];
      LZ_EACH(e, kAhead) {
        const int64_t row = (cloud_start + reader[e].point) * y.channels;
        v[e] = load<T, V>(y.uv, 2 * row + y.channels + channel);
        before[e] = load<T, V>(gated, row + channel);
        winner[e] = load<int16_t, V>(slot, row + channel);
      }
      LZ_EACH(e, kAhead) {
        if (first + e >= end) continue;
        LZ_EACH(i, V) {
          const W grad = before[e][i];
          sum_v[i] += v[e][i];
          won[i] += winner[e][i] == reader[e].slot ? grad : W{0};
        }
      }
    }

    Lanes<W, V> of_u = {};
    if (const W degree = end - begin; degree > 0) {
      LZ_EACH(i, V) {
        of_u[i] = gradient.scale[i] * won[i] + gradient.per_y[i] * (degree * u[i] + sum_v[i]) +
                  degree * gradient.constant[i];
      }
    }
    store<T, V>(grad_uv, 2 * point * y.channels + channel, of_u);
  }
};

template <typename Runtime>
void EdgeSteps<Runtime>::moments(const Edges& y, const void* weight, const Moments& moments,
                                 const EdgeSummary& summary, Runtime& runtime) {
  if constexpr (std::is_same_v<Runtime, CudaRuntime>) {
    if (has_cached_moments(y)) return cached_moments(y, weight, moments, summary, runtime);
  }
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    sweep(EdgeMoments<T, V>{{}, y, Divisor(y.points), weight, moments, summary},
          Extent{y.clouds * y.points, y.channels, y.slots}, runtime,
          MomentsTotal<Wide<T>>{moments, y.channels, 0});
  });
}

template <typename Runtime>
void EdgeSteps<Runtime>::backward(const Edges& y, const EdgeSummary& summary, const Norm& norm,
                                  const void* grad, const NormSums& sums, const int64_t* order,
                                  void* grad_uv, Runtime& runtime) {
  if constexpr (std::is_same_v<Runtime, CudaRuntime>) {
    if (!order && has_cached_backward(y)) {
      return cached_backward(y, summary, norm, grad, sums, grad_uv, runtime);
    }
  }
  const int64_t points = y.clouds * y.points;
  const ReversedGraph graph = reverse(y, order, runtime);
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    T* gated = runtime.template scratch<T>(points * y.channels);
    sweep(OwnGradient<T, V>{{}, y.channels, summary, norm, grad, sums, gated, grad_uv},
          Extent{points, y.channels}, runtime);
    sweep(
        NeighborGradient<T, V>{
            {}, y, Divisor(y.points), graph, norm, summary.slot, gated, sums, grad_uv},
        Extent{points, y.channels, y.slots}, runtime);
  });
}

}  // namespace layerzoo::batch_norm
