// A sketch of a batch: its points centred, scaled and rounded to float16 for the tensor cores.
//
// Centring keeps a common offset from eating the precision. How well the centre and the scale are
// chosen bears on speed alone, so they come from a few points of each cloud.
#pragma once

#include "feature_knn/feature_knn.h"
#include "feature_knn/sorting.cuh"

namespace layerzoo {

constexpr int kTile = 64;         // points
constexpr int kGroup = 8;         // points; a warp loads a chunk of each of them at once
constexpr int kChunk = 32;        // axes
constexpr int kChunksAtOnce = 2;  // whose loads overlap; a point is padded to a multiple
constexpr int kFragments = kTile / kGroup * kWarp;  // per chunk of a tile

// Each tile is rotated by its own amount, so that no order of the points, such as that of an image
// 64 pixels wide, puts a query's neighbours all in the same column.
__device__ __forceinline__ int rotation(int tile) { return tile * 0x9e3779b9u >> 26; }
__device__ __forceinline__ int row_in_slot(int slot) {
  return (slot & -kTile) | ((slot + rotation(slot / kTile)) & (kTile - 1));
}
__device__ __forceinline__ int slot_of_row(int row) {
  return (row & -kTile) | ((row - rotation(row / kTile)) & (kTile - 1));
}

// Fragments are (tiles, chunks, groups, lanes), in the order in which the tensor cores take
// their registers. As points, lane 4g + t has 8 axes of its group's point g. As queries, each two
// groups are interleaved, and the first of them holds the first 4 axes of both.
struct Sketch {
  int chunks;                     // per point
  uint4 *as_points, *as_queries;  // either may be null
  float* energies;  // (tiles, kTile): half the squared norm, or not finite if the point is left out

  __device__ int64_t first_fragment(int64_t tile) const { return tile * chunks * kFragments; }
};

template <typename Real>
struct Frame {
  Real* centres;  // (B, D)
  Real* scales;   // (B,)
};

constexpr int kFrameThreads = 128;

// A block per cloud. The centre is the probes' median, which an outlier does not move.
template <typename T>
__global__ void choose_frame(FeatureKnn search, Frame<Wide<T>> frame) {
  using Real = Wide<T>;
  constexpr int kProbes = 16;
  constexpr float kSpread = 256;  // of the scaled probes: 2^8 below overflow, 2^22 above underflow
  __shared__ int widest;
  const int64_t cloud = blockIdx.x, length = search.point_batch.length(cloud);
  const int dimensions = search.dimensions;
  const T* points =
      static_cast<const T*>(search.points) + search.point_batch.start(cloud) * dimensions;
  if (threadIdx.x == 0) widest = 0;
  __syncthreads();

  float spread = 0;
  for (int axis = threadIdx.x; axis < dimensions; axis += kFrameThreads) {
    Real values[kProbes];
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      values[i] = length > 0 ? Real(points[length * i / kProbes * dimensions + axis]) : 0;
    }
    // Relative to one of them, float32 tells float64 values apart. The others go to the ends.
    Real origin = 0;
#pragma unroll
    for (int i = 0; i < kProbes; ++i) origin = isfinite(values[i]) ? values[i] : origin;
    if constexpr (std::is_same_v<Real, float>) origin = 0;
    float sorted[kProbes];
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      sorted[i] = isfinite(values[i]) ? float(values[i] - origin) : i % 2 ? INFINITY : -INFINITY;
    }
    sort_values<1>(sorted);
    const float middle = (sorted[kProbes / 2 - 1] + sorted[kProbes / 2]) / 2;
    const float median = isfinite(middle) ? middle : 0;
    frame.centres[cloud * dimensions + axis] = origin + median;
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      if (isfinite(sorted[i])) spread = fmaxf(spread, fabsf(sorted[i] - median));
    }
  }
  atomicMax(&widest, __float_as_int(spread));
  __syncthreads();
  if (threadIdx.x == 0) {
    const float scale = kSpread / __int_as_float(widest);
    frame.scales[cloud] = isfinite(scale) && scale > 0 ? scale : 1;
  }
}

// A block per tile, a warp per two groups. A point that overflows float16 is left out, like one
// that is not finite: the queries that could need it are found out and searched in full.
template <typename T>
__global__ void draw_sketch(const T* points, Batch batch, int dimensions, bool loads_packs,
                            Frame<Wide<T>> frame, Sketch sketch) {
  using Real = Wide<T>;
  constexpr int kAxes = kChunk * kGroup / kWarp;  // per lane
  const Located located = locate_tile(batch, blockIdx.x, kTile);
  const int64_t cloud = located.cloud, length = batch.length(cloud);
  const int tile = located.index, lane = threadIdx.x % kWarp, group = threadIdx.x / kWarp * 2;
  const int slot = tile * kTile + group * kGroup + lane / 4;
  const int rows[2] = {row_in_slot(slot), row_in_slot(slot + kGroup)};
  const Real* centre = frame.centres + cloud * dimensions;
  const Real scale = frame.scales[cloud];
  points += batch.start(cloud) * dimensions;

  const auto load = [&]<typename Value>(const Value* values, int first, bool exists) {
    if (loads_packs && exists && first < dimensions) return load_pack<kAxes>(values + first);
    Pack<Value, kAxes> loaded;
#pragma unroll
    for (int i = 0; i < kAxes; ++i) {
      loaded[i] = exists && first + i < dimensions ? values[first + i] : Value(0.f);
    }
    return loaded;
  };
  float norms[2] = {};
  for (int chunk = 0; chunk < sketch.chunks; ++chunk) {
    const int first = chunk * kChunk + lane % 4 * kAxes;
    const auto origin = load(centre, first, true);
    Pack<T, kAxes> values[2];
    uint4 fragments[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] = load(points + int64_t{rows[i]} * dimensions, first, rows[i] < length);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Pack<Half, kAxes> rounded;
#pragma unroll
      for (int axis = 0; axis < kAxes; ++axis) {
        rounded[axis] = __float2half_rn((Real(values[i][axis]) - origin[axis]) * scale);
        norms[i] += float(rounded[axis]) * float(rounded[axis]);
      }
      memcpy(&fragments[i], &rounded, sizeof rounded);
    }
    const auto [upper, lower] = fragments;
    const int64_t place =
        sketch.first_fragment(blockIdx.x) + int64_t{chunk} * kFragments + group * kWarp + lane;
    if (sketch.as_points) {
      sketch.as_points[place] = upper;
      sketch.as_points[place + kWarp] = lower;
    }
    if (sketch.as_queries) {
      sketch.as_queries[place] = {upper.x, lower.x, upper.y, lower.y};
      sketch.as_queries[place + kWarp] = {upper.z, lower.z, upper.w, lower.w};
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float norm = warp_sum(norms[i], 4);
    float& energy = sketch.energies[int64_t{blockIdx.x} * kTile + slot % kTile + i * kGroup];
    if (lane % 4 == 0) energy = rows[i] < length ? norm / 2 : INFINITY;
  }
}

template <typename T>
Frame<Wide<T>> make_frame(const FeatureKnn& search, CudaRuntime& runtime) {
  const int64_t clouds = search.point_batch.clouds;
  Wide<T>* memory = runtime.scratch<Wide<T>>(clouds * (search.dimensions + 1));
  const Frame<Wide<T>> frame{memory, memory + clouds * search.dimensions};
  launch(choose_frame<T>, {clouds, kFrameThreads}, runtime, search, frame);
  return frame;
}

enum class Role { kPoints, kQueries, kBoth };

template <typename T>
Sketch make_sketch(const FeatureKnn& search, Role role, const Frame<Wide<T>>& frame,
                   CudaRuntime& runtime) {
  const Batch& batch = role == Role::kQueries ? search.query_batch : search.point_batch;
  const void* points = role == Role::kQueries ? search.query : search.points;
  const int64_t tiles = tile_count(batch, kTile);
  const int chunks = round_up(ceil_div(search.dimensions, kChunk), kChunksAtOnce);
  const auto fragments_unless = [&](Role other) {
    return role == other ? nullptr : runtime.scratch<uint4>(tiles * chunks * kFragments);
  };
  const Sketch sketch{chunks, fragments_unless(Role::kQueries), fragments_unless(Role::kPoints),
                      runtime.scratch<float>(tiles * kTile)};
  const bool loads_packs = search.dimensions % 8 == 0 && is_aligned(points, 16);
  launch(draw_sketch<T>, {tiles, kFragments / 2}, runtime, static_cast<const T*>(points), batch,
         search.dimensions, loads_packs, frame, sketch);
  return sketch;
}

}  // namespace layerzoo
