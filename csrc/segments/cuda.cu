// A team of threads takes a piece: `width` of them side by side on packs of channels, and `depth`
// on successive rows. Teams are one row deep where segments are short on average, and fill a block
// where they are long. A second kernel merges the pieces of the segments that were cut.
#include "common/rows.cuh"
#include "segments/pieces.h"
#include "segments/rules.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // rows that a thread loads at once
constexpr int kRowsPerThread = 16, kLeastStep = 64;
constexpr int kMergeWidth = 4, kMostMergeBlocks = 1024;

struct Teams {
  int64_t packs;   // in a row
  unsigned slabs;  // teams side by side on a row
  unsigned width, depth, per_block;

  Teams(const Segments& segments, int pack_width) : packs(segments.channels / pack_width) {
    slabs = ceil_div(packs, kWarp);
    width = ceil_div(packs, slabs);
    const int64_t mean_length = segments.rows / std::max<int64_t>(segments.count, 1);
    for (depth = 1; 2 * depth * width <= kThreads && 2 * depth * kInFlight <= mean_length;) {
      depth *= 2;
    }
    per_block = kThreads / (width * depth);
  }

  int64_t step() const { return std::max<int64_t>(kLeastStep, depth * kRowsPerThread); }
  Grid grid(const Pieces& pieces) const {
    return {ceil_div(pieces.items(), per_block) * slabs, int(per_block * depth * width)};
  }

  __device__ int64_t item() const {
    return int64_t{blockIdx.x / slabs} * per_block + threadIdx.x / (width * depth);
  }
  __device__ int64_t pack() const {
    return int64_t{blockIdx.x % slabs} * width + threadIdx.x % width;
  }
  __device__ unsigned level() const { return threadIdx.x / width & (depth - 1); }
};

// Leaves the team's states in its threads of level 0. The whole block must call it.
template <typename Fold, int V>
__device__ void merge_levels(const Fold& rule, typename Fold::State (&states)[V], unsigned level,
                             unsigned width, unsigned depth) {
  __shared__ typename Fold::State handed[V][kThreads];
  for (unsigned half = depth / 2; half > 0; half /= 2) {
    if (level >= half && level < 2 * half) {
#pragma unroll
      for (int v = 0; v < V; ++v) handed[v][threadIdx.x] = states[v];
    }
    __syncthreads();
    if (level < half) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        states[v] = rule.merge(states[v], handed[v][threadIdx.x + half * width]);
      }
    }
  }
}

// Calls visit(row, its pack of `values`) for this thread's rows, kInFlight loads at a time.
template <int V, bool kLoads, typename T, typename Visit>
__device__ __forceinline__ void for_own_rows(const Segments& segments, const Teams& teams,
                                             const Piece& piece, const T* values,
                                             const Visit& visit) {
  const int length = piece.end - piece.begin, depth = teams.depth;
  for (int first = teams.level(); first < length; first += kInFlight * depth) {
    int64_t rows[kInFlight];
    Pack<T, V> packs[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      rows[j] = piece.begin + min(first + j * depth, length - 1);
      if (segments.order) rows[j] = segments.order[rows[j]];
    }
    bool fits = true;  // one check, since a branch between the loads would hold them up
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) fits &= rows[j] >= 0 && rows[j] < segments.rows;
    assert(fits && "order is out of range");
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (kLoads && first + j * depth < length) {
        packs[j] = load_pack<V>(values + rows[j] * segments.channels);
      }
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (first + j * depth < length) visit(rows[j], convert<Wide<T>>(packs[j]));
    }
  }
}

// `owners` gets, for each probe, the cut segment whose first piece it is, or -1.
template <typename Fold, int V>
__global__ void __launch_bounds__(kThreads)
    fold_pieces(const Pieces pieces, const Teams teams, const Fold rule,
                typename Fold::State* partials, int64_t* owners) {
  const int64_t item = teams.item(), channel = teams.pack() * V;
  const int64_t channels = pieces.segments.channels;
  const Piece piece = pieces[item];
  const bool has_work = piece.exists && !pieces.is_outside(piece) && channel < channels;
  typename Fold::State states[V];
#pragma unroll
  for (int v = 0; v < V; ++v) states[v] = rule.empty();
  if (has_work) {
    const auto* values = static_cast<const typename Fold::Value*>(rule.task.values) + channel;
    for_own_rows<V, true>(pieces.segments, teams, piece, values, [&](int64_t row, auto pack) {
#pragma unroll
      for (int v = 0; v < V; ++v) states[v] = rule.merge(states[v], rule.of(pack[v], row));
    });
  }
  merge_levels(rule, states, teams.level(), teams.width, teams.depth);
  if (teams.level() != 0) return;
  if (item < pieces.probes() && channel == 0) {
    const bool is_first = has_work && piece.begin == pieces.segments.offsets[piece.segment];
    owners[item] = is_first ? piece.segment : -1;
  }
  if (!has_work) return;
  if (pieces.is_cut(piece)) {
#pragma unroll
    for (int v = 0; v < V; ++v) partials[item * channels + channel + v] = states[v];
  } else {
    rule.template finish<V>(states, piece.length, piece.segment * channels + channel);
  }
}

// A block takes kMergeWidth channels of a candidate: an entry of `owners`, or else a segment.
template <typename Fold>
__global__ void __launch_bounds__(kThreads)
    merge_pieces(const Pieces pieces, const Fold rule, const typename Fold::State* partials,
                 const int64_t* owners, int64_t candidates) {
  constexpr int kDepth = kThreads / kMergeWidth;
  const int64_t channels = pieces.segments.channels, slabs = ceil_div(channels, kMergeWidth);
  const unsigned level = threadIdx.x / kMergeWidth;
  __shared__ int64_t found[kThreads];
  __shared__ int found_count;
  // Few candidates are cut segments, so each thread looks at one.
  for (int64_t first = blockIdx.x; first < candidates * slabs; first += gridDim.x * kThreads) {
    if (threadIdx.x == 0) found_count = 0;
    __syncthreads();
    if (const int64_t task = first + threadIdx.x * gridDim.x; task < candidates * slabs) {
      const int64_t segment = owners ? owners[task / slabs] : task / slabs;
      if (segment >= 0 && pieces.is_cut(pieces.whole(segment))) {
        found[atomicAdd(&found_count, 1)] = segment * slabs + task % slabs;
      }
    }
    __syncthreads();
    const int count = found_count;
    for (int i = 0; i < count; ++i) {
      const Piece whole = pieces.whole(found[i] / slabs);
      const int64_t channel = found[i] % slabs * kMergeWidth + threadIdx.x % kMergeWidth;
      const auto* own = partials + pieces.first_probe(whole) * channels + channel;
      const int64_t parts = channel < channels ? whole.length / pieces.step : 0;
      typename Fold::State state[1] = {rule.empty()};
#pragma unroll 8
      for (int64_t part = level; part < parts; part += kDepth) {
        state[0] = rule.merge(state[0], own[part * channels]);
      }
      merge_levels(rule, state, level, kMergeWidth, kDepth);
      if (level == 0 && channel < channels) {
        rule.template finish<1>(state, whole.length, whole.segment * channels + channel);
      }
      __syncthreads();
    }
    __syncthreads();
  }
}

template <typename Spread, int V>
__global__ void __launch_bounds__(kThreads)
    spread_pieces(const Pieces pieces, const Teams teams, const Spread rule) {
  using T = typename Spread::Value;
  const int64_t channel = teams.pack() * V, channels = pieces.segments.channels;
  const Piece piece = pieces[teams.item()];
  if (piece.begin == piece.end || channel >= channels) return;
  const bool is_outside = pieces.is_outside(piece);
  typename Spread::State states[V] = {};
  if (!is_outside) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      states[v] = rule.load(piece.length, piece.segment * channels + channel + v);
    }
  }
  const T* values = nullptr;
  if constexpr (Spread::kReadsValues) values = rule.values + channel;
  for_own_rows<V, Spread::kReadsValues>(
      pieces.segments, teams, piece, values, [&](int64_t row, auto pack) {
#pragma unroll
        for (int v = 0; v < V; ++v) pack[v] = is_outside ? 0 : rule.make(states[v], pack[v], row);
        store_pack(rule.results + row * channels + channel, convert<T>(pack));
      });
}

template <typename Fold>
void fold(const Segments& segments, const Fold& rule, CudaRuntime& runtime) {
  if (segments.channels == 0) return;
  constexpr int V = kPackWidth<typename Fold::Value>;
  const bool is_packed = splits_into_packs(segments.channels, V, {rule.task.values});
  const Teams teams(segments, is_packed ? V : 1);
  const Pieces pieces{segments, teams.step()};
  const int64_t probes = pieces.probes();
  auto* partials = runtime.scratch<typename Fold::State>(probes * segments.channels);
  auto* owners = runtime.scratch<int64_t>(probes);
  launch(is_packed ? fold_pieces<Fold, V> : fold_pieces<Fold, 1>, teams.grid(pieces), runtime,
         pieces, teams, rule, partials, owners);
  const int64_t candidates = std::min(probes, segments.count);
  const int64_t tasks = candidates * ceil_div(segments.channels, kMergeWidth);
  launch(merge_pieces<Fold>, {std::min<int64_t>(tasks, kMostMergeBlocks), kThreads}, runtime,
         pieces, rule, partials, probes < segments.count ? owners : nullptr, candidates);
}

template <typename Spread>
void spread(const Segments& segments, const Spread& rule, CudaRuntime& runtime) {
  if (segments.channels == 0) return;
  constexpr int V = kPackWidth<typename Spread::Value>;
  bool is_packed = splits_into_packs(segments.channels, V, {rule.results});
  if constexpr (Spread::kReadsValues) is_packed &= is_aligned(rule.values, 16);
  const Teams teams(segments, is_packed ? V : 1);
  const Pieces pieces{segments, teams.step()};
  launch(is_packed ? spread_pieces<Spread, V> : spread_pieces<Spread, 1>, teams.grid(pieces),
         runtime, pieces, teams, rule);
}

}  // namespace

LZ_DEFINE_SEGMENT_OPS(CudaRuntime)

}  // namespace layerzoo
