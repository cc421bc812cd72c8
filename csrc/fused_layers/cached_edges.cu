// A block has a multiprocessor to itself, and takes one cache line's worth of channels over a run
// of points. So the rows that their edges read, all of one cloud, stay in the L1 cache. A team of
// eight lanes takes a point: they load eight of its neighbours' numbers, then each row together.
#include "common/generation.cuh"
#include "fused_layers/cached_edges.h"
#include "fused_layers/edges.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::batch_norm {
namespace {

constexpr int kTeam = 8, kLineBytes = 16 * kTeam, kAhead = 4;
constexpr int kMomentThreads = 512, kGradientThreads = 1024;

// The grid is `stripes` runs of `run` points, by the lines of a row.
struct Runs {
  int lines, stripes;
  int64_t run, points;

  Runs(const Edges& y, int threads)
      : lines(y.channels * size_of(y.dtype) / kLineBytes), points(y.clouds * y.points) {
    stripes = std::clamp<int64_t>(multiprocessors() / lines, 1, ceil_div(points, threads / kTeam));
    run = ceil_div(points, stripes);
  }

  template <typename T>
  __device__ int channel() const {
    return (blockIdx.x % lines * kTeam + threadIdx.x % kTeam) * kPackWidth<T>;
  }

  // Calls visit(point, is_own) in whole warps. A team with no point left repeats the last.
  template <typename Visit>
  __device__ __forceinline__ void for_points(const Visit& visit) const {
    const int64_t begin = blockIdx.x / lines * run, end = min(begin + run, points);
    for (int64_t first = begin + threadIdx.x / kWarp * (kWarp / kTeam); first < end;
         first += blockDim.x / kTeam) {
      const int64_t point = first + threadIdx.x % kWarp / kTeam;
      visit(min(point, end - 1), point < end);
    }
  }
};

// Calls visit(row, place) for each place < count whose row_at(place) isn't -1. `count` is the
// warp's, and `stride` in bytes.
template <typename T, typename RowAt, typename Visit>
__device__ __forceinline__ void for_rows(const T* rows, uint32_t stride, int count,
                                         const RowAt& row_at, const Visit& visit) {
  constexpr int V = kPackWidth<T>;
  const int member = threadIdx.x % kTeam;
  int upcoming = row_at(member);
  for (int first = 0; first < count; first += kTeam) {
    const int named = upcoming;
    upcoming = row_at(first + kTeam + member);
    LZ_EACH(part, kTeam / kAhead) {
      if (first + part * kAhead >= count) break;
      int row[kAhead];
      Stored<T, V> values[kAhead];
      LZ_EACH(e, kAhead) row[e] = __shfl_sync(kAllLanes, named, part * kAhead + e, kTeam);
      LZ_EACH(e, kAhead) {
        const uint64_t offset = uint64_t{static_cast<uint32_t>(max(row[e], 0))} * stride;
        values[e] = load<T, V>(reinterpret_cast<const char*>(rows) + offset, 0);
      }
      LZ_EACH(e, kAhead) {
        if (row[e] >= 0) visit(values[e], first + part * kAhead + e);
      }
    }
  }
}

// GroupScan for half types, which compares two channels at a time. Their squares are exact in
// float32, so it takes the pivot out only at the end.
template <typename T>
struct PairScan {
  static constexpr int V = kPackWidth<T>;
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  const uint32_t (&flips)[V / 2];  // the sign bits of channels that want the minimum
  Stored<T, V> best;
  Stored<int16_t, V> slot = {};
  GroupScan<float, V> scan;

  __device__ explicit PairScan(const uint32_t (&flips)[V / 2]) : flips(flips) {
    // NaN, which the first row replaces.
    LZ_EACH(i, V / 2) best.words[i] = 0x7fff7fff;
  }

  __device__ __forceinline__ void add(const Stored<T, V>& row, int at) {
#if __CUDA_ARCH__ >= 800
    ++scan.count;
    LZ_EACH(i, V / 2) {
      const uint32_t word = row.words[i] ^ flips[i];
      const Pair value = reinterpret_cast<const Pair&>(word);
      Pair& kept = reinterpret_cast<Pair&>(best.words[i]);
      const uint32_t stays = __hle2_mask(value, kept);
      best.words[i] = (best.words[i] & stays) | (word & ~stays);
      slot.words[i] = (slot.words[i] & stays) | (at * 0x10001u & ~stays);
    }
    LZ_EACH(i, V) scan.sum[i] += row[i], scan.squares[i] += row[i] * row[i];
#endif
  }

  __device__ __forceinline__ GroupScan<float, V> around(const Lanes<float, V>& pivot) {
    if (scan.count == 0) return {};  // The pivot of padding may be NaN.
    LZ_EACH(i, V / 2) best.words[i] ^= flips[i];
    LZ_EACH(i, V) {
      const float sum = scan.sum[i], squares = scan.squares[i];
      scan.sum[i] = sum - scan.count * pivot[i];
      scan.squares[i] = isfinite(squares) ? squares - pivot[i] * (sum + scan.sum[i]) : squares;
      scan.best[i] = best[i], scan.slot[i] = slot[i];
    }
    return scan;
  }
};

// `partial` is (stripes, 3, C).
template <typename T>
__global__ void __launch_bounds__(kMomentThreads, 1)
    scan_edges(const __grid_constant__ EdgeMoments<T, kPackWidth<T>> step, Runs runs,
               float* partial) {
  constexpr int V = kPackWidth<T>, kWarps = kMomentThreads / kWarp, kLine = kTeam * V;
  const Edges& y = step.y;
  const int channel = runs.channel<T>(), slots = y.slots;
  const Pooling<float, V> pooling = step.prepare(channel);
  uint32_t flips[V / 2] = {};
  bool has_flat_channel = false;  // with a weight of 0, which PairScan doesn't know
  LZ_EACH(i, V) {
    flips[i / 2] |= pooling.direction[i] < 0 ? 0x8000u << i % 2 * 16 : 0;
    has_flat_channel |= pooling.direction[i] == 0;
  }
  const bool takes_pairs = sizeof(T) == 2 && !__any_sync(kAllLanes, has_flat_channel);

  Sums<float, V, 3> sums;
  int64_t stray = -1;  // checked after the loop, where an assertion costs no registers
  runs.for_points([&](int64_t point, bool is_own) {
    const auto v = step.own_term(point, channel);
    const auto for_edges = [&](const auto& visit) {
      const auto neighbor_at = [&](int slot) {
        const int64_t found = slot < slots ? whole_index(y.index, point * slots + slot) : -1;
        const bool fits = static_cast<uint64_t>(found) < static_cast<uint64_t>(y.points);
        if (!fits && found != -1) stray = found;
        return fits ? static_cast<int>(found) : -1;
      };
      for_rows(step.cloud_of(point) + channel, 2 * y.channels * sizeof(T), slots, neighbor_at,
               visit);
    };
    GroupScan<float, V> scan;
    if (!takes_pairs) {
      const Lanes<float, V> pivot = step.pivot_for_neighbors(pooling, v);
      for_edges([&](const auto& u, int slot) { scan.add(u, slot, pivot, pooling.direction); });
    } else if constexpr (sizeof(T) == 2) {
      PairScan<T> pairs(flips);
      for_edges([&](const auto& u, int slot) { pairs.add(u, slot); });
      scan = pairs.around(step.pivot_for_neighbors(pooling, v));
    }
    if (is_own) step.summarize(pooling, scan, v, point, channel, sums);
  });
  checked_index(stray, y.points);
  if (!partial) return;

  __shared__ float per_warp[kWarps][3][kLine];
  LZ_EACH(row, 3) {
    LZ_EACH(i, V) {
      float sum = sums[row][i];
      for (int apart = kTeam; apart < kWarp; apart *= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, apart);
      }
      if (threadIdx.x % kWarp < kTeam)
        per_warp[threadIdx.x / kWarp][row][channel % kLine + i] = sum;
    }
  }
  __syncthreads();
  if (threadIdx.x >= 3 * kLine) return;
  const int row = threadIdx.x / kLine, column = threadIdx.x % kLine;
  float sum = 0;
  LZ_EACH(warp, kWarps) sum += per_warp[warp][row][column];
  const int64_t stripe = blockIdx.x / runs.lines;
  partial[(3 * stripe + row) * y.channels + blockIdx.x % runs.lines * kLine + column] = sum;
}

struct Backward {
  Edges y;
  Divisor per_cloud;
  EdgeSummary summary;
  Norm norm;
  const void* grad;
  NormSums sums;
  void* grad_uv;
};

// Only one edge of a point wins each channel, so those gradients are scattered, in shared memory.
// A block takes kWarp channels of a cloud, and half a warp a point. It writes the gradient of v,
// and in the place of u's what each point has won.
template <typename T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    scatter_winners(const __grid_constant__ Backward in) {
  constexpr int kLanes = kWarp / 2, kLines = kGradientThreads / kLanes;
  const Edges& y = in.y;
  const int parts = y.channels / kWarp, points = y.points;
  const int line = threadIdx.x / kLanes, column = threadIdx.x % kLanes * 2;
  const int64_t start = int64_t{blockIdx.x / parts} * points;
  const int channel = blockIdx.x % parts * kWarp + column;
  float* const won = dynamic_shared<float>() + column;  // (N, kWarp)
  const OwnGradient<T, 2> own = {{},      y.channels, in.summary, in.norm,
                                 in.grad, in.sums,    nullptr,    in.grad_uv};
  const Gradient<float, 2> gradient = own.prepare(channel);
  for (int point = line; point < points; point += kLines) store_pack<2>(won + point * kWarp, {});
  __syncthreads();

  for (int first = line; first < points; first += kAhead * kLines) {
    typename OwnGradient<T, 2>::Fetched rows[kAhead];
    Stored<int16_t, 2> slots[kAhead];
    uint32_t winners[kAhead][2];
    const auto row_at = [&](int e) { return start + min(first + e * kLines, points - 1); };
    LZ_EACH(e, kAhead) {
      slots[e] = load<int16_t, 2>(in.summary.slot, row_at(e) * y.channels + channel);
      rows[e] = own.fetch(row_at(e), channel);
    }
    LZ_EACH(e, kAhead) {
      LZ_EACH(i, 2) {
        const int slot = min(slots[e][i], static_cast<int>(y.slots) - 1);
        winners[e][i] = low_word(y.index, row_at(e) * y.slots + slot);
      }
    }
    LZ_EACH(e, kAhead) {
      if (first + e * kLines >= points) continue;
      const Lanes<float, 2> gated = own.write_own(gradient, rows[e], row_at(e), channel);
      LZ_EACH(turn, 2) {
        const bool is_second = turn != line % 2;  // so that a warp's halves share no bank
        const uint32_t winner = is_second ? winners[e][1] : winners[e][0];
        const float value = is_second ? gated[1] : gated[0];
        if (winner < points) atomicAdd(won + winner * kWarp + is_second, value);
      }
    }
  }
  __syncthreads();
  for (int point = line; point < points; point += kLines) {
    const Pack<float, 2> sum = load_pack<2>(won + point * kWarp);
    store<T, 2>(in.grad_uv, 2 * (start + point) * y.channels + channel,
                {gradient.scale[0] * sum[0], gradient.scale[1] * sum[1]});
  }
}

// Adds to the gradient of u what reaches every edge through the moments.
template <typename T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    add_through_moments(const __grid_constant__ Backward in, ReversedGraph graph, Runs runs) {
  constexpr int V = kPackWidth<T>;
  const Edges& y = in.y;
  const int channel = runs.channel<T>();
  const Gradient<float, V> gradient(in.norm, in.sums, channel);
  runs.for_points([&](int64_t point, bool is_own) {
    const int64_t start = in.per_cloud.quotient(point) * y.points;
    const int64_t begin = point > start ? graph.ends[point - 1] : 0;
    const int degree = is_own ? graph.ends[point] - begin : 0;
    const Reader* readers = graph.readers + start * y.slots + begin;
    int longest = max(degree, __shfl_xor_sync(kAllLanes, degree, kTeam));
    longest = max(longest, __shfl_xor_sync(kAllLanes, longest, 2 * kTeam));

    Lanes<float, V> sum_v = {};
    for_rows(
        static_cast<const T*>(y.uv) + (2 * start + 1) * y.channels + channel,
        2 * y.channels * sizeof(T), longest,
        [&](int place) { return place < degree ? readers[place].point : -1; },
        [&](const Stored<T, V>& v, int) {
          LZ_EACH(i, V)
          sum_v[i] += v[i];
        });
    if (degree == 0) return;

    const int64_t offset = 2 * point * y.channels + channel;
    const Stored<T, V> u = load<T, V>(y.uv, offset);
    const Pack<T, V> won = load_pack<V>(static_cast<const T*>(in.grad_uv) + offset);
    Lanes<float, V> of_u;
    LZ_EACH(i, V) {
      of_u[i] = static_cast<float>(won[i]) + gradient.per_y[i] * (degree * u[i] + sum_v[i]) +
                degree * gradient.constant[i];
    }
    store<T, V>(in.grad_uv, offset, of_u);
  });
}

size_t winner_bytes(const Edges& y) { return y.points * kWarp * sizeof(float); }

}  // namespace

bool has_cached_moments(const Edges& y) {
  return y.dtype != DType::kFloat64 && y.clouds * y.points * y.slots * y.channels > 0 &&
         y.channels * size_of(y.dtype) % kLineBytes == 0 && running_generation() >= kAmpere;
}

void cached_moments(const Edges& y, const void* weight, const Moments& moments,
                    const EdgeSummary& summary, CudaRuntime& runtime) {
  const Runs runs(y, kMomentThreads);
  float* partial = moments.batch ? runtime.scratch<float>(runs.stripes * 3 * y.channels) : nullptr;
  dispatch(y.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      const EdgeMoments<T, kPackWidth<T>> step = {{},     y,       Divisor(y.points),
                                                  weight, moments, summary};
      launch(scan_edges<T>, {runs.stripes * runs.lines, kMomentThreads}, runtime, step, runs,
             partial);
    }
  });
  finish_sums<3>(partial, runs.stripes, y.channels, runtime,
                 MomentsTotal<float>{moments, y.channels, 0});
}

bool has_cached_backward(const Edges& y) {
  return has_cached_moments(y) && winner_bytes(y) <= static_cast<size_t>(max_shared_bytes());
}

void cached_backward(const Edges& y, const EdgeSummary& summary, const Norm& norm, const void* grad,
                     const NormSums& sums, void* grad_uv, CudaRuntime& runtime) {
  const Backward in = {y, Divisor(y.points), summary, norm, grad, sums, grad_uv};
  dispatch(y.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) {
      launch(scatter_winners<T>, {y.clouds * y.channels / kWarp, kGradientThreads, winner_bytes(y)},
             runtime, in);
      if (!sums.bias) return;
      const Runs runs(y, kGradientThreads);
      launch(add_through_moments<T>, {runs.stripes * runs.lines, kGradientThreads}, runtime, in,
             reverse(y, nullptr, runtime), runs);
    }
  });
}

}  // namespace layerzoo::batch_norm
