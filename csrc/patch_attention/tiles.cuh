// A block's share of the patches, and the way of its rows between global and shared memory.
//
// A thread moves one head of one row, so it has all the pairs that a rotation needs.
#pragma once

#include <cassert>

#include "patch_attention/fragments.cuh"
#include "patch_attention/patch_attention.h"

namespace layerzoo::attention {

constexpr int kTile = 256;  // threads in a block, and the rows that it owns; a warp has 32

// Places in the order, from `begin` up to `end`.
struct Span {
  int begin, end;
};

struct Share {
  int head;
  Span cloud, patch, own;

  __device__ Span keys(int patch_size) const {
    return {max(cloud.begin, patch.end - patch_size), patch.end};
  }
};

// The host doesn't know the clouds' sizes. Cloud c numbers its patches from offsets[c] / K + c on,
// which leaves each enough, and the blocks of a number that isn't used own nothing.
inline int64_t count_blocks(const PatchAttention& op) {
  return (int64_t{op.rows} / op.patch_size + op.clouds) * ceil_div(op.patch_size, kTile) * op.heads;
}

__device__ __forceinline__ Share find_share(const PatchAttention& op) {
  const int size = op.patch_size, tiles = (size + kTile - 1) / kTile;
  const int tile = blockIdx.x / op.heads, number = tile / tiles;
  Span cloud{0, op.rows};
  int low = 0;
  if (op.offsets) {
    for (int high = op.clouds; high - low > 1;) {
      const int middle = (low + high) / 2;
      (static_cast<int>(op.offsets[middle]) / size + middle <= number ? low : high) = middle;
    }
    const int64_t begin = op.offsets[low], end = op.offsets[low + 1];
    assert(op.offsets[0] == 0 && op.offsets[op.clouds] == op.rows && 0 <= begin && begin <= end &&
           end <= op.rows && "offsets must rise from 0 to the number of rows");
    cloud = {static_cast<int>(begin), static_cast<int>(end)};
  }
  const int begin = cloud.begin + (number - cloud.begin / size - low) * size;
  const Span patch{begin, min(begin + size, cloud.end)};
  const int first = begin + tile % tiles * kTile;
  return {static_cast<int>(blockIdx.x % op.heads),
          cloud,
          patch,
          {first, min(first + kTile, patch.end)}};
}

// The row at this thread's place in a tile that starts at `first`, or -1 from `end` on.
__device__ __forceinline__ int row_at(const PatchAttention& op, int first, int end) {
  const int place = first + threadIdx.x;
  if (place >= end) return -1;
  const int64_t row = op.order[place];
  assert(row >= 0 && row < op.rows && "order is out of range");
  return static_cast<int>(row);
}

// One head of one row, two channels a word.
template <int D>
struct Words {
  static constexpr int kWidth = D % 8 == 0 ? 4 : 1;  // words in a load
  uint32_t pairs[kGroups<D> * 4] = {};

  // Head number `head` of an array of heads; zeros unless `present`.
  __device__ __forceinline__ static Words load(const void* array, int64_t head, bool present) {
    Words words;
    if (!present) return words;
    const uint32_t* source = static_cast<const uint32_t*>(array) + head * (D / 2);
#pragma unroll
    for (int i = 0; i < D / 2; i += kWidth) {
      const auto pack = load_pack<kWidth>(source + i);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) words.pairs[i + j] = pack[j];
    }
    return words;
  }

  template <int kStep = kWidth, int kCount = D / 2>
  __device__ __forceinline__ void store(void* array, int64_t head) const {
    uint32_t* destination = static_cast<uint32_t*>(array) + head * (D / 2);
#pragma unroll
    for (int i = 0; i < kCount; i += kStep) {
      Pack<uint32_t, kStep> pack;
#pragma unroll
      for (int j = 0; j < kStep; ++j) pack[j] = pairs[i + j];
      store_pack(destination + i, pack);
    }
  }

  __device__ __forceinline__ void stage(uint16_t (*tile)[kStride]) const {
    store<4, kGroups<D> * 4>(tile[threadIdx.x], 0);
  }
};

template <typename T, int D>
__device__ __forceinline__ Pack<float, D> widen(const Words<D>& words) {
  Pack<float, D> values;
#pragma unroll
  for (int i = 0; i < D / 2; ++i) {
    const float2 pair = unpack_pair<T>(words.pairs[i]);
    values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
  }
  return values;
}

template <typename T, int D>
__device__ __forceinline__ Words<D> narrow(const Pack<float, D>& values) {
  Words<D> words;
#pragma unroll
  for (int i = 0; i < D / 2; ++i) words.pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
  return words;
}

// The rotary embedding of `row`, or with a direction of -1 its transpose.
__device__ __forceinline__ void rotate(Pack<float, 18>& values, const PatchAttention& op, int row,
                                       float direction) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const float position = direction * static_cast<int>(op.coords[int64_t{row} * 3 + axis]);
#pragma unroll
    for (int j = 0; j < 3; ++j) {
      // The fast sine is accurate only within a turn.
      const float turn = fmaf(position, op.turns[j], -rintf(position * op.turns[j]));
      float sine, cosine;
      __sincosf(6.283185307f * turn, &sine, &cosine);
      const float u = values[6 * axis + j], v = values[6 * axis + j + 3];
      values[6 * axis + j] = u * cosine - v * sine;
      values[6 * axis + j + 3] = v * cosine + u * sine;
    }
  }
}

enum Part { kQuery, kKey, kValue };

__device__ __forceinline__ int64_t head_in_qkv(const PatchAttention& op, int row, Part part,
                                               int head) {
  return (int64_t{row} * 3 + part) * op.heads + head;
}

template <typename T, int D>
__device__ __forceinline__ Words<D> load_part(const PatchAttention& op, int row, Part part,
                                              int head) {
  const auto words = Words<D>::load(op.qkv, head_in_qkv(op, row, part, head), row >= 0);
  if constexpr (D == 18) {
    if (part != kValue && op.coords && row >= 0) {
      auto values = widen<T>(words);
      rotate(values, op, row, 1);
      return narrow<T>(values);
    }
  }
  return words;
}

union alignas(16) Tiles {
  uint16_t rows[2][kTile][kStride];
  float results[kTile][kStride];
};

// Hands each lane one row of its warp's sums. No other warp may be reading `tiles` as rows.
template <int D>
__device__ __forceinline__ Pack<float, D> own_row(const float (&sums)[2][kGroups<D>][4],
                                                  Tiles& tiles) {
  const int lane = threadIdx.x % kWarp, first = threadIdx.x - lane + lane / 4;
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 4; ++r) {
#pragma unroll
    for (int g = 0; g < kGroups<D>; ++g) {
      const float* pair = &sums[r / 2][g][r % 2 * 2];
      store_pack<2>(&tiles.results[first + 8 * r][8 * g + lane % 4 * 2], {{pair[0], pair[1]}});
    }
  }
  __syncwarp();
  Pack<float, D> values;
#pragma unroll
  for (int i = 0; i < D; i += 2) {
    const auto pair = load_pack<2>(&tiles.results[threadIdx.x][i]);
    values[i] = pair[0], values[i + 1] = pair[1];
  }
  return values;
}

}  // namespace layerzoo::attention
