// Tensor cores narrow each query's search to a shortlist that holds all its true neighbours.
//
// A warp takes 32 queries past the tiles of their cloud twice, with the scores q·p - |p|²/2 in
// registers alone. The first pass keeps the best score of each of a tile's 64 columns: the k-th
// best of those bounds the k-th neighbour's. The second lists the points that pass this bound,
// widened by the worst that rounding can do. That is about 26 points for k = 20.
#pragma once

#include "feature_knn/sketch.cuh"

namespace layerzoo {

// One for each slot of the queries' sketch.
struct Shortlists {
  int capacity = 0;      // a longer list stands for the whole cloud
  int* sizes = nullptr;  // (slots,); null if every query searches the whole cloud
  int* rows = nullptr;   // (slots, capacity)
};

namespace shortlist {

constexpr int kWarps = 4;
constexpr int kColumnGroups = kTile / kGroup;
constexpr int kRows = 4;                     // queries per lane: lane 4g + t has g, g + 8, ...
constexpr int kColumns = 2 * kColumnGroups;  // per lane: it has 2t and 2t + 1 of each group
constexpr int kMaxRank = kTile / 2;          // past it, too many neighbours share a column

using Scores = float[kRows][kColumns];

// Adds the products over 16 axes, of two groups of queries and one of points.
__device__ __forceinline__ void multiply(float& c0, float& c1, float& c2, float& c3, uint4 query,
                                         uint2 point) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
      " {%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(query.x), "r"(query.y), "r"(query.z), "r"(query.w), "r"(point.x), "r"(point.y));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, "
      "{%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(query.x), "r"(query.y), "r"(query.z), "r"(query.w), "r"(point.x), "r"(point.y));
#endif
}

__device__ __forceinline__ void multiply_chunk(const uint4* queries, const uint4* points,
                                               Scores& scores) {
  uint4 query[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) query[row] = __ldg(queries + row * kWarp);
#pragma unroll
  for (int group = 0; group < kColumnGroups; ++group) {
    const uint4 point = __ldg(points + group * kWarp);
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      float *upper = &scores[row][2 * group], *lower = &scores[row + 1][2 * group];
      multiply(upper[0], upper[1], lower[0], lower[1], query[row], {point.x, point.y});
      multiply(upper[0], upper[1], lower[0], lower[1], query[row + 1], {point.z, point.w});
    }
  }
}

// A lane's view of the two sketches.
struct Operands {
  const uint4* queries;
  const uint4* points;
  const float2* energies;
  int chunks, tiles;

  // Calls consume(tile, scores) for the tiles first, first + step, ... Fragments go straight from
  // the cache to registers, so warps never wait for each other.
  template <typename Consume>
  __device__ __forceinline__ void sweep(int first, int step, const Consume& consume) const {
    for (int tile = first; tile < tiles; tile += step) {
      Scores scores;
#pragma unroll
      for (int group = 0; group < kColumnGroups; ++group) {
        const float2 energy = __ldg(energies + tile * (kTile / 2) + group * (kGroup / 2));
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          scores[row][2 * group] = -energy.x;
          scores[row][2 * group + 1] = -energy.y;
        }
      }
      const uint4 *query = queries, *point = points + int64_t{tile} * chunks * kFragments;
      __builtin_assume(chunks >= kChunksAtOnce);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; chunk += kChunksAtOnce) {
#pragma unroll
        for (int i = 0; i < kChunksAtOnce; ++i, query += kFragments, point += kFragments) {
          multiply_chunk(query, point, scores);
        }
      }
      consume(tile, scores);
    }
  }
};

// Per query, a score that `wanted` points or more reach. Many are found in several turns, each over
// its own tiles.
__device__ __forceinline__ void bound_scores(const Operands& operands, int wanted,
                                             float (&bound)[kRows]) {
  const int turns = (wanted + kMaxRank - 1) / kMaxRank;
  const int place = kTile - (wanted + turns - 1) / turns;
#pragma unroll
  for (int row = 0; row < kRows; ++row) bound[row] = INFINITY;
  for (int turn = 0; turn < turns; ++turn) {
    Scores best;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) best[i / kColumns][i % kColumns] = -INFINITY;
    operands.sweep(turn, turns, [&](int, const Scores& scores) {
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        float& kept = best[i / kColumns][i % kColumns];
        kept = fmaxf(kept, scores[i / kColumns][i % kColumns]);
      }
    });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sort_values<4>(best[row]);
      float found = best[row][0];  // indexing by `place` would move the array to local memory
#pragma unroll
      for (int i = 1; i < kColumns; ++i) {
        if (i <= place % kColumns) found = fmaxf(found, best[row][i]);
      }
      bound[row] = fminf(bound[row], __shfl_sync(kAllLanes, found, place / kColumns, 4));
    }
  }
}

// The score that every true neighbour exceeds, or NaN if the sketch can't tell. Rounding moves a
// point by at most 2^-11 of its norm, and a point at distance d has a norm of at most |q| + d.
__device__ __forceinline__ float allow_for_rounding(float bound, float energy, int chunks) {
  const float norm = sqrtf(2 * energy), squared = 2 * (energy - bound);
  const float both_norms = 2 * norm + sqrtf(fmaxf(squared, 0));
  const float summing_error = (2 * chunks + 4) * 0x1p-22f * both_norms * both_norms;
  const float shift = 0x1.1p-11f * both_norms + 0x1p-21f * chunks;
  const float reach = sqrtf(fmaxf(squared, 0) + summing_error) + 2 * shift;
  constexpr float kBelowOverflow = 65000;
  return norm + reach < kBelowOverflow ? energy - (reach * reach + summing_error) / 2 : NAN;
}

__global__ __launch_bounds__(kWarps* kWarp, 2) void select(Batch query_batch, Batch point_batch,
                                                           Sketch queries, Sketch points,
                                                           int wanted, Shortlists lists) {
  __shared__ int all_sizes[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = uniform_warp();
  const int64_t first_query = (int64_t{blockIdx.x} * kWarps + warp) * kWarp;
  const int64_t query_tile = first_query / kTile;
  if (query_tile >= tile_count(query_batch, kTile)) return;
  const Located located = locate_tile(query_batch, query_tile, kTile);
  const int64_t cloud = located.cloud, point_tile = first_tile(point_batch, cloud, kTile);
  if (located.index * kTile >= query_batch.length(cloud)) return;
  const Operands operands{
      queries.as_queries + queries.first_fragment(query_tile) +
          first_query % kTile / kGroup * kWarp + lane,
      points.as_points + points.first_fragment(point_tile) + lane,
      reinterpret_cast<const float2*>(points.energies + point_tile * kTile) + lane % 4,
      points.chunks, static_cast<int>(ceil_div(point_batch.length(cloud), kTile))};

  float threshold[kRows];
  bound_scores(operands, wanted, threshold);
  int* sizes = all_sizes[warp];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int query = row * kGroup + lane / 4;
    const float energy = queries.energies[first_query + query];
    threshold[row] = allow_for_rounding(threshold[row], energy, points.chunks);
    if (lane % 4 == 0) sizes[query] = isnan(threshold[row]) ? lists.capacity + 1 : 0;
  }
  __syncwarp();

  int* rows = lists.rows + first_query * lists.capacity;
  operands.sweep(0, 1, [&](int tile, const Scores& scores) {
    // Shifting in the sign of a difference takes two instructions a score. NaN's is clear.
    unsigned passed[kRows] = {};
#pragma unroll
    for (int column = kColumns - 1; column >= 0; --column) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float shortfall = threshold[row] - scores[row][column];
        passed[row] = __funnelshift_l(__float_as_uint(shortfall), passed[row], 1);
      }
    }
    uint64_t left = passed[0] | passed[1] << kColumns;
    left |= uint64_t{passed[2] | passed[3] << kColumns} << 2 * kColumns;
    for (; left != 0; left &= left - 1) {
      const unsigned bit = __ffsll(left) - 1, column = bit % kColumns;
      const int query = bit / kColumns * kGroup + lane / 4;
      const int slot = tile * kTile + column / 2 * kGroup + lane % 4 * 2 + column % 2;
      const unsigned entry = atomicAdd(&sizes[query], 1);
      if (entry < lists.capacity) rows[int64_t{query} * lists.capacity + entry] = row_in_slot(slot);
    }
    __syncwarp();
  });
  lists.sizes[first_query + lane] = sizes[lane];
}

}  // namespace shortlist

template <typename T>
Shortlists make_shortlists(const FeatureKnn& search, CudaRuntime& runtime) {
  const Batch &query_batch = search.query_batch, &point_batch = search.point_batch;
  const int64_t wanted = search.k + search.exclude_self,
                capacity = round_up(3 * wanted + 32, kWarp);
  if (capacity >= point_batch.capacity || search.dimensions == 0) return {};

  const auto frame = make_frame<T>(search, runtime);
  const bool is_self = search.query == search.points &&
                       query_batch.capacity == point_batch.capacity &&
                       query_batch.starts.data == point_batch.starts.data &&
                       query_batch.lengths.data == point_batch.lengths.data;
  const Sketch points =
      make_sketch<T>(search, is_self ? Role::kBoth : Role::kPoints, frame, runtime);
  const Sketch queries = is_self ? points : make_sketch<T>(search, Role::kQueries, frame, runtime);

  const int64_t count = tile_count(query_batch, kTile) * kTile;
  int* memory = runtime.scratch<int>(count * (1 + capacity));
  const Shortlists lists{static_cast<int>(capacity), memory, memory + count};
  launch(shortlist::select, thread_per_item(count, shortlist::kWarps * kWarp), runtime, query_batch,
         point_batch, queries, points, static_cast<int>(wanted), lists);
  return lists;
}

}  // namespace layerzoo
