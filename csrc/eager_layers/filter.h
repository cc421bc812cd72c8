// NeighborConv's filter, straight from the maps: no neighbourhood is ever stored.
#pragma once

#include "eager_layers/kernels.h"
#include "fused_layers/edges.h"

namespace layerzoo::eager_layers {

using namespace batch_norm;

template <typename W>
struct MeasureNeighborhood {
  Filter filter;
  Divisor per_cloud;
  W* scales;
  bool* has_neighbor;

  LZ_INLINE void operator()(int64_t point) const {
    const W* own = static_cast<const W*>(filter.coordinates) + 3 * point;
    const W* cloud =
        static_cast<const W*>(filter.coordinates) + 3 * per_cloud.quotient(point) * filter.points;
    W squares = 0;
    bool has_any = false;
    int64_t stray = -1;  // checked after the loop, so that a GPU overlaps its loads
    for (int64_t slot = point * filter.slots; slot < (point + 1) * filter.slots; ++slot) {
      const int64_t neighbor = whole_index(filter.index, slot);
      const bool fits = static_cast<uint64_t>(neighbor) < static_cast<uint64_t>(filter.points);
      if (!fits && neighbor != -1) stray = neighbor;
      has_any |= fits;
      LZ_EACH(axis, 3) {
        const W offset = cloud[3 * (fits ? neighbor : 0) + axis] - own[axis];
        squares += fits ? offset * offset : W{0};
      }
    }
    checked_index(stray, filter.points);
    scales[point] = 1 / std::sqrt(squares / (3 * filter.slots) + W(1e-12));
    has_neighbor[point] = has_any;
  }
};

// What the steps share. Their V channels belong to one axis.
template <typename T, int V>
struct FilterAccess {
  using W = Wide<T>;
  Filter filter;
  Divisor per_cloud;

  LZ_INLINE int axis_of(int64_t channel) const {
    return (3 * channel >= filter.channels) + (3 * channel >= 2 * filter.channels);
  }
  LZ_INLINE int64_t cloud_start(int64_t point) const {
    return per_cloud.quotient(point) * filter.points;
  }
  LZ_INLINE W coordinate(int64_t point, int axis) const {
    return element<W>(filter.coordinates, 3 * point + axis);
  }
  LZ_INLINE bool is_point(int32_t neighbor) const {
    return static_cast<uint32_t>(neighbor) < static_cast<uint32_t>(filter.points);
  }
  LZ_INLINE void add(Lanes<W, V>& sum, const Stored<T, V>& values, int64_t slot, int64_t channel,
                     W offset) const {
    const auto taps = load<W, V>(filter.taps, slot * filter.channels + channel);
    const auto slopes = load<W, V>(filter.slopes, slot * filter.channels + channel);
    LZ_EACH(i, V) sum[i] += values[i] * (taps[i] + slopes[i] * offset);
  }
};

template <typename T, int V>
struct FilterPoint : LoopStep<T, V, 0, 4> {
  using W = Wide<T>;
  using LoopStep<T, V, 0, 4>::kAhead;
  FilterAccess<T, V> in;
  void* result;

  LZ_INLINE int prepare(int64_t channel) const { return in.axis_of(channel); }
  LZ_INLINE void finish(int axis, Nothing, int64_t point, int64_t channel, Sums<W, V, 0>&) const {
    const Filter& filter = in.filter;
    const int64_t start = in.cloud_start(point);
    const W own = in.coordinate(point, axis), scale = element<W>(filter.scales, point);
    const int slots = filter.slots;
    Lanes<W, V> sum = {};
    for (int first = 0; first < slots; first += kAhead) {
      int32_t neighbor[kAhead];
      Stored<T, V> values[kAhead];
      W position[kAhead];
      LZ_EACH(e, kAhead) {
        neighbor[e] = first + e < slots ? low_word(filter.index, point * slots + first + e) : -1;
      }
      LZ_EACH(e, kAhead) {
        const int64_t row = start + (in.is_point(neighbor[e]) ? neighbor[e] : 0);
        values[e] = load<T, V>(filter.maps, row * filter.channels + channel);
        position[e] = in.coordinate(row, axis);
      }
      LZ_EACH(e, kAhead) {
        if (!in.is_point(neighbor[e])) continue;
        in.add(sum, values[e], first + e, channel, (position[e] - own) * scale);
      }
    }
    store<T, V>(result, point * filter.result_stride + channel, sum);
  }
};

// Each point collects from those that read it.
template <typename T, int V>
struct MapGradient : LoopStep<T, V, 0, 4> {
  using W = Wide<T>;
  using LoopStep<T, V, 0, 4>::kAhead;
  FilterAccess<T, V> in;
  ReversedGraph graph;
  const void* grad;
  void* of_maps;

  LZ_INLINE int prepare(int64_t channel) const { return in.axis_of(channel); }
  LZ_INLINE void finish(int axis, Nothing, int64_t point, int64_t channel, Sums<W, V, 0>&) const {
    const Filter& filter = in.filter;
    const int64_t start = in.cloud_start(point);
    const int64_t begin = point > start ? graph.ends[point - 1] : 0, end = graph.ends[point];
    const Reader* readers = graph.readers + start * filter.slots;
    const W own = in.coordinate(point, axis);
    Lanes<W, V> sum = {};
    for (int64_t first = begin; first < end; first += kAhead) {
      Reader reader[kAhead];
      Stored<T, V> values[kAhead];
      W offset[kAhead];
      LZ_EACH(e, kAhead) reader[e] = readers[first + e < end ? first + e : first];
      LZ_EACH(e, kAhead) {
        const int64_t row = start + reader[e].point;
        values[e] = load<T, V>(grad, row * filter.result_stride + channel);
        offset[e] = (own - in.coordinate(row, axis)) * element<W>(filter.scales, row);
      }
      LZ_EACH(e, kAhead) {
        if (first + e < end) in.add(sum, values[e], reader[e].slot, channel, offset[e]);
      }
    }
    store<T, V>(of_maps, point * filter.channels + channel, sum);
  }
};

// Sweeps K * C columns, one for each tap, over the points.
template <typename T, int V>
struct TapGradient : Step<T, V, 2, 4> {
  using W = Wide<T>;
  struct Fetched {
    Stored<T, V> grad, values;
    W offset;
    bool is_point;
  };
  FilterAccess<T, V> in;
  const void* grad;

  LZ_INLINE Nothing prepare(int64_t) const { return {}; }
  LZ_INLINE Fetched fetch(int64_t point, int64_t column) const {
    const Filter& filter = in.filter;
    const uint32_t slot = static_cast<uint32_t>(column) / static_cast<uint32_t>(filter.channels);
    const int64_t channel = column - slot * filter.channels;
    const int axis = in.axis_of(channel);
    const int32_t neighbor = low_word(filter.index, point * filter.slots + slot);
    const int64_t row = in.cloud_start(point) + (in.is_point(neighbor) ? neighbor : 0);
    const W offset = in.coordinate(row, axis) - in.coordinate(point, axis);
    return {load<T, V>(grad, point * filter.result_stride + channel),
            load<T, V>(filter.maps, row * filter.channels + channel),
            offset * element<W>(filter.scales, point), in.is_point(neighbor)};
  }
  LZ_INLINE void finish(Nothing, const Fetched& edge, int64_t, int64_t, Sums<W, V, 2>& sums) const {
    if (!edge.is_point) return;
    LZ_EACH(i, V) {
      const W product = edge.grad[i] * edge.values[i];
      sums[0][i] += product;
      sums[1][i] += product * edge.offset;
    }
  }
};

template <typename Runtime>
void Kernels<Runtime>::measure(const Filter& filter, void* scales, bool* has_neighbor,
                               Runtime& runtime) {
  dispatch(filter.dtype, [&]<typename T>() {
    using W = Wide<T>;
    for_each(filter.clouds * filter.points, runtime,
             MeasureNeighborhood<W>{filter, Divisor(filter.points), static_cast<W*>(scales),
                                    has_neighbor});
  });
}

template <typename Runtime>
void Kernels<Runtime>::filter(const Filter& filter, void* result, Runtime& runtime) {
  with_lanes(filter.dtype, filter.channels / 3, [&]<typename T, int V>() {
    sweep(FilterPoint<T, V>{{}, {filter, Divisor(filter.points)}, result},
          Extent{filter.clouds * filter.points, filter.channels, filter.slots}, runtime);
  });
}

template <typename Runtime>
void Kernels<Runtime>::filter_gradients(const Filter& filter, const void* grad,
                                        const int64_t* order, void* of_maps, void* of_weights,
                                        Runtime& runtime) {
  const Edges edges = {filter.dtype, filter.clouds, filter.points, filter.slots, 0,
                       nullptr,      filter.index};
  const ReversedGraph graph = reverse(edges, order, runtime);
  const int64_t points = filter.clouds * filter.points, taps = filter.slots * filter.channels;
  with_lanes(filter.dtype, filter.channels / 3, [&]<typename T, int V>() {
    const FilterAccess<T, V> in = {filter, Divisor(filter.points)};
    sweep(MapGradient<T, V>{{}, in, graph, grad, of_maps},
          Extent{points, filter.channels, filter.slots}, runtime);
    sweep(TapGradient<T, V>{{}, in, grad}, Extent{points, taps}, runtime,
          PlainTotal<Wide<T>>{static_cast<Wide<T>*>(of_weights), taps});
  });
}

}  // namespace layerzoo::eager_layers
