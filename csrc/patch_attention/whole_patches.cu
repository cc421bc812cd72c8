// All three gradients from one exponential a score, where a head of a patch fits in shared memory.
//
// A block keeps the patch's queries there, with the sums of their gradients. A warp holds some keys
// in registers and visits the queries chunk by chunk, each warp one chunk ahead of the next. So no
// two add to a query at once, and they do so in a fixed order.
#include "patch_attention/tiles.cuh"

namespace layerzoo::attention {
namespace {

constexpr int kLongest = 1024;
// On an H100, 8 warps of 64 keys take an eighth less time than 16 of 32.
constexpr int kWarps = 8, kStrips = 4, kThreads = kWarps * kWarp, kOwnKeys = 16 * kStrips;

// The gradients of 16 queries, as tensor cores hold them: by group of channels, then by lane.
template <int D>
struct QuerySums {
  Pack<float, 4> quads[4 * D];

  static __device__ int place(int group, int lane) {
    return group < 2 ? group * kWarp + lane : 2 * kWarp + lane / 4;
  }
  static __device__ bool is_own(int group) { return group < 2 || threadIdx.x % 4 == 0; }

  __device__ __forceinline__ void load(float (&sums)[kGroups<D>][4]) const {
#pragma unroll
    for (int g = 0; g < kGroups<D>; ++g) {
      const auto quad = is_own(g) ? quads[place(g, threadIdx.x % kWarp)] : Pack<float, 4>{};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[g][i] = quad[i];
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kGroups<D>][4]) {
#pragma unroll
    for (int g = 0; g < kGroups<D>; ++g) {
      const float* sum = sums[g];
      if (is_own(g)) quads[place(g, threadIdx.x % kWarp)] = {{sum[0], sum[1], sum[2], sum[3]}};
    }
  }

  __device__ __forceinline__ Pack<float, D> row(int query) const {
    Pack<float, D> values;
#pragma unroll
    for (int i = 0; i < D; ++i) {
      values[i] = quads[place(i / 8, query % 8 * 4 + i % 8 / 2)][query / 8 * 2 + i % 2];
    }
    return values;
  }
};

template <int D>
struct Patch {
  uint16_t queries[kLongest][kStride], grads[kLongest][kStride];
  Pack<float, 4> pairs[kLongest / 2];  // of two queries: their log sums, then their shifts
  QuerySums<D> sums[kLongest / 16];
  union alignas(16) {
    uint16_t rows[kWarp][kStride];
    float results[kWarp][18];
  } of_warp[kWarps];
};

template <typename T, int D>
struct Differentiator {
  const PatchAttention& op;
  const PatchAttentionUpstream& upstream;
  void* grad_qkv;
  Patch<D>& patch;
  int head;

  struct Keys {
    Fragment<D> keys[kStrips], transposed_keys[kStrips], values[kStrips];
    float key_sums[kStrips][kGroups<D>][4] = {}, value_sums[kStrips][kGroups<D>][4] = {};
  };

  __device__ __forceinline__ void stage(Span queries) const {
    const int count = round_up(queries.end - queries.begin, 16);
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int row = row_at(op, queries.begin + i, queries.end);
      const auto grad = Words<D>::load(op, upstream.grad, row, int64_t{row} * op.heads + head);
      const auto left = widen<T>(grad);
      const auto right =
          widen<T>(Words<D>::load(op, upstream.attended, row, int64_t{row} * op.heads + head));
      const int64_t slot = int64_t{head} * op.rows + queries.begin + i;
      patch.pairs[i / 2][i % 2] = row >= 0 ? upstream.log_sums[slot] : INFINITY;
      load_part<T, D>(op, row, kQuery, head).stage(patch.queries[i]);
      grad.stage(patch.grads[i]);
      float shift = 0;
#pragma unroll
      for (int c = 0; c < D; ++c) shift -= left[c] * right[c];
      patch.pairs[i / 2][i % 2 + 2] = shift;
    }
    for (int i = threadIdx.x; i < count * D / 4; i += kThreads) {
      reinterpret_cast<Pack<float, 4>*>(patch.sums)[i] = {};
    }
  }

  __device__ __forceinline__ void load(Keys& own, Span span) const {
    const int lane = threadIdx.x % kWarp;
    auto& rows = patch.of_warp[threadIdx.x / kWarp].rows;
#pragma unroll
    for (int m = 0; m < kStrips; m += 2) {
      const int row = row_at(op, span.begin + 16 * m + lane, span.end);
      const auto value = load_part<T, D>(op, row, kValue, head);
      const auto key = load_part<T, D>(op, row, kKey, head);
      __syncwarp();
      key.stage(rows[lane]);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        own.keys[m + n] = load_fragment<D>(rows + 16 * n);
        own.transposed_keys[m + n] = load_fragment<D, true>(rows + 16 * n);
      }
      __syncwarp();
      value.stage(rows[lane]);
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 2; ++n) own.values[m + n] = load_fragment<D>(rows + 16 * n);
    }
  }

  // Of the warp's keys, `count` exist.
  template <bool kPartial>
  __device__ __forceinline__ void meet(Keys& own, int count, Span chunk) const {
    count -= threadIdx.x % kWarp / 4;
#pragma unroll 1
    for (int first = chunk.begin; first < chunk.end; first += 16) {
      const auto queries = load_fragment<D>(patch.queries + first);
      const auto grads = load_fragment<D>(patch.grads + first);
      const auto transposed_queries = load_fragment<D, true>(patch.queries + first);
      const auto transposed_grads = load_fragment<D, true>(patch.grads + first);
      const Pack<float, 4>* pairs = patch.pairs + unsigned(first) / 2 + threadIdx.x % 4;
      const Pack<float, 4> columns[2] = {pairs[0], pairs[4]};
      float query_sums[kGroups<D>][4];
      patch.sums[unsigned(first) / 16].load(query_sums);
#pragma unroll
      for (int m = 0; m < kStrips; ++m) {
        float scores[2][4], slopes[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          scores[i / 4][i % 4] = kPartial && 16 * m + i / 2 % 2 * 8 >= count ? -INFINITY : 0.f;
          slopes[i / 4][i % 4] = columns[i / 4][2 + i % 2];
        }
        add_dots<T>(scores, own.keys[m], queries);
        add_dots<T>(slopes, own.values[m], grads);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& score = scores[i / 4][i % 4];
          score = power_of_two(fmaf(score, kScaleInBits<D>, -columns[i / 4][i % 2]));
          slopes[i / 4][i % 4] *= score;
        }
        const auto weights = as_weights<T>(slopes);
        add_weighted<T>(own.value_sums[m], as_weights<T>(scores), transposed_grads);
        add_weighted<T>(own.key_sums[m], weights, transposed_queries);
        add_weighted<T>(query_sums, transposed(weights), own.transposed_keys[m]);
      }
      patch.sums[unsigned(first) / 16].store(query_sums);
    }
  }

  __device__ __forceinline__ void write(Pack<float, D> values, int row, Part part,
                                        bool adds) const {
    if (row < 0) return;
    if (part != kValue) undo_scores(values, op, row);
    const int64_t place = head_in_qkv(op, row, part, head);
    if (adds) {
      const auto earlier = widen<T>(Words<D>::load(op, grad_qkv, row, place));
#pragma unroll
      for (int i = 0; i < D; ++i) values[i] += earlier[i];
    }
    narrow<T>(values).store(grad_qkv, place);
  }

  // Keys before the queries are borrowed, and have their own patch's gradient already.
  __device__ __forceinline__ void run(Span queries, int first_key) const {
    const int warp = threadIdx.x / kWarp, count = queries.end - queries.begin;
    const int chunk = (count + 16 * kWarps - 1) / (16 * kWarps) * 16;
    stage(queries);
#pragma unroll 1
    for (; first_key < queries.end; first_key += kWarps * kOwnKeys) {
      const Span span{first_key + warp * kOwnKeys, queries.end};
      Keys own;
      load(own, span);
#pragma unroll 1
      for (unsigned turn = warp; turn < warp + kWarps; ++turn) {
        __syncthreads();
        const int begin = turn % kWarps * chunk, keys = span.end - span.begin;
        if (keys >= kOwnKeys) {
          meet<false>(own, keys, {begin, min(begin + chunk, count)});
        } else if (keys > 0) {
          meet<true>(own, keys, {begin, min(begin + chunk, count)});
        }
      }
      auto& results = patch.of_warp[warp].results;
#pragma unroll
      for (int m = 0; m < kStrips; m += 2) {
        const int place = span.begin + 16 * m + threadIdx.x % kWarp;
        const int row = row_at(op, place, span.end);
        write(own_row<D>(own.key_sums + m, results), row, kKey, place < queries.begin);
        write(own_row<D>(own.value_sums + m, results), row, kValue, place < queries.begin);
      }
    }
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const int row = row_at(op, queries.begin + i, queries.end);
      write(patch.sums[i / 16].row(i % 16), row, kQuery, false);
    }
    __syncthreads();
  }
};

// A cloud's last, short patch goes to the block of the patch whose keys it borrows. Blocks run from
// the last to the first, so that the grid doesn't end on one of those.
template <typename T, int D>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate_patches(const __grid_constant__ PatchAttention op,
                          const __grid_constant__ PatchAttentionUpstream upstream, void* grad_qkv) {
  const Share share = find_share(op, gridDim.x - 1 - blockIdx.x, kLongest);
  Span queries = share.patch;
  const int count = queries.end - queries.begin;
  if (count <= 0 || (count < op.patch_size && queries.begin > share.cloud.begin)) return;
  const Differentiator<T, D> block{op, upstream, grad_qkv, *dynamic_shared<Patch<D>>(), share.head};
#pragma unroll 1
  do {
    block.run(queries, max(share.cloud.begin, queries.end - op.patch_size));
    queries = {queries.end, share.cloud.end};
  } while (queries.begin < queries.end && queries.end - queries.begin < op.patch_size);
}

}  // namespace

bool differentiate_whole_patches(const PatchAttention& op, PatchAttentionUpstream upstream,
                                 void* grad_qkv, CudaRuntime& runtime) {
  // Shorter patches would leave most warps without keys.
  if (op.patch_size > kLongest || op.patch_size <= kTile) return false;
  bool is_done = false;
  dispatch_head(op, [&]<typename T, int D>() {
    if (sizeof(Patch<D>) > static_cast<size_t>(max_shared_bytes())) return;
    const Grid grid{count_blocks(op, kLongest), kThreads, sizeof(Patch<D>)};
    launch(differentiate_patches<T, D>, grid, runtime, op, upstream, grad_qkv);
    is_done = true;
  });
  return is_done;
}

}  // namespace layerzoo::attention
