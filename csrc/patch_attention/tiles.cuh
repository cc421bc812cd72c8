// A block's share of the patches, and the way of its rows between global and shared memory.
//
// A thread moves one head of one row, so it has all the pairs that a rotation needs.
#pragma once

#include <cassert>

#include "patch_attention/fragments.cuh"
#include "patch_attention/patch_attention.h"

namespace layerzoo::attention {

constexpr int kTile = 256;  // threads in a block, and the rows that it owns; a warp has 32

template <int D>
constexpr float kScale = D == 16 ? 0.25f : 0.23570226f;
template <int D>
constexpr float kScaleInBits = kScale<D> * 1.44269504f;

__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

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
inline int64_t count_blocks(const PatchAttention& op, int tile_size) {
  return (int64_t{op.rows} / op.patch_size + op.clouds) * ceil_div(op.patch_size, tile_size) *
         op.heads;
}

__device__ __forceinline__ Share find_share(const PatchAttention& op, unsigned block,
                                            int tile_size) {
  const int size = op.patch_size, tiles = (size + tile_size - 1) / tile_size;
  const int tile = block / op.heads, number = tile / tiles;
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
  const int first = begin + tile % tiles * tile_size;
  return {
      static_cast<int>(block % op.heads), cloud, patch, {first, min(first + tile_size, patch.end)}};
}

// -1 from `end` on.
__device__ __forceinline__ int row_at(const PatchAttention& op, int place, int end) {
  if (place >= end) return -1;
  const int64_t row = op.order[place];
  assert(row >= 0 && row < op.rows && "order is out of range");
  return static_cast<int>(row);
}

// One head of one row, two channels a word. Each lane's lies in another line of the cache, so what
// counts is the number of instructions, and a head of 18 is aligned only to a word.
template <int D>
struct Words {
  uint32_t pairs[kGroups<D> * 4] = {};

  // Head number `head` of an array of heads, which lies in `row`; zeros for a row of -1.
  __device__ __forceinline__ static Words load(const PatchAttention& op, const void* array, int row,
                                               int64_t head) {
    Words words;
    if (row < 0) return words;
    const uint32_t* source = static_cast<const uint32_t*>(array) + head * (D / 2);
    if (D == 18 && row == op.rows - 1) {  // where whole pieces might reach past the array
#pragma unroll
      for (int i = 0; i < D / 2; ++i) words.pairs[i] = source[i];
      return words;
    }
    const int shift = D == 18 ? head % 4 : 0;
#pragma unroll
    for (int i = 0; i < kGroups<D> * 4; i += 4) {
      const auto piece = load_pack<4>(source - shift + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) words.pairs[i + j] = piece[j];
    }
    if constexpr (D == 18) {
      auto& w = words.pairs;
#pragma unroll
      for (int i = 0; i < 10; ++i) w[i] = shift & 2 ? w[i + 2] : w[i];
#pragma unroll
      for (int i = 0; i < 12; ++i) w[i] = i >= 9 ? 0 : shift & 1 ? w[i + 1] : w[i];
    }
    return words;
  }

  __device__ __forceinline__ void store(void* array, int64_t head) const {
    uint32_t* destination = static_cast<uint32_t*>(array) + head * (D / 2);
    if constexpr (D == 16) {
      stage(reinterpret_cast<uint16_t*>(destination));
    } else {
      const bool is_odd = head % 2;
      destination[is_odd ? 0 : 8] = is_odd ? pairs[0] : pairs[8];
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        store_pack<2>(destination + is_odd + i,
                      {{is_odd ? pairs[i + 1] : pairs[i], is_odd ? pairs[i + 2] : pairs[i + 1]}});
      }
    }
  }

  __device__ __forceinline__ void stage(uint16_t* row) const {
#pragma unroll
    for (int i = 0; i < kGroups<D> * 4; i += 4) {
      store_pack<4>(reinterpret_cast<uint32_t*>(row) + i,
                    {{pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]}});
    }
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

// From the gradient of a query or key as the scores take it, to that of the one in `qkv`.
template <int D>
__device__ __forceinline__ void undo_scores(Pack<float, D>& values, const PatchAttention& op,
                                            int row) {
#pragma unroll
  for (int i = 0; i < D; ++i) values[i] *= kScale<D>;
  if constexpr (D == 18) {
    if (op.coords) rotate(values, op, row, -1);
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
  const auto words = Words<D>::load(op, op.qkv, row, head_in_qkv(op, row, part, head));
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

// Hands each lane one row of its warp's two sets of sums, through 32 rows that no other warp uses.
template <int D, int kWidth>
__device__ __forceinline__ Pack<float, D> own_row(const float (*sums)[kGroups<D>][4],
                                                  float (*rows)[kWidth]) {
  const int lane = threadIdx.x % kWarp;
  __syncwarp();
#pragma unroll
  for (int r = 0; r < 4; ++r) {
#pragma unroll
    for (int g = 0; g < kGroups<D>; ++g) {
      const float* pair = &sums[r / 2][g][r % 2 * 2];
      const int channel = 8 * g + lane % 4 * 2;
      if (channel < D) store_pack<2>(&rows[lane / 4 + 8 * r][channel], {{pair[0], pair[1]}});
    }
  }
  __syncwarp();
  Pack<float, D> values;
#pragma unroll
  for (int i = 0; i < D; i += 2) {
    const auto pair = load_pack<2>(&rows[lane][i]);
    values[i] = pair[0], values[i + 1] = pair[1];
  }
  return values;
}

template <typename Body>
void dispatch_head(const PatchAttention& op, const Body& body) {
  const int capability = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
                         device_attribute(cudaDevAttrComputeCapabilityMinor);
  if (capability < (op.dtype == DType::kFloat16 ? 75 : 80)) {
    throw std::invalid_argument("expected a GPU with tensor cores for this dtype");
  }
  const auto with_type = [&]<typename T>() {
    if (op.channels == 16) return body.template operator()<T, 16>();
    body.template operator()<T, 18>();
  };
  if (op.dtype == DType::kFloat16) return with_type.template operator()<Half>();
  with_type.template operator()<BFloat16>();
}

// Does nothing and returns false unless a patch fits into the card's shared memory.
bool differentiate_whole_patches(const PatchAttention& op, PatchAttentionUpstream upstream,
                                 void* grad_qkv, CudaRuntime& runtime);

}  // namespace layerzoo::attention
