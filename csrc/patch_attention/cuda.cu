// A block owns 256 places of a patch for one head, and keeps their rows in registers. The rows that
// they meet pass through shared memory, gathered and rotated on the way.
//
// With so few channels the exponentials take longer than the products, so whatever can ride on the
// tensor cores does: the softmax's denominator, masks, and the subtraction in its gradient.
// Where whole_patches.cu can't serve, queries and keys get their gradients from a kernel each, so
// that nothing is summed with atomics.
#include "patch_attention/tiles.cuh"

namespace layerzoo {
namespace attention {
namespace {

// A row's maximum is raised only when a score is this many bits above it, which is seldom.
constexpr float kHeadroom = 8;

__device__ __forceinline__ int first_of_warp() { return threadIdx.x / kWarp * kWarp; }

// The start of scores against 16 keys, of which `count` exist.
template <bool kPartial>
__device__ __forceinline__ void start_scores(float (&scores)[2][4], int count) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int key = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    scores[i / 4][i % 4] = kPartial && key >= count ? -INFINITY : 0.f;
  }
}

// Stages the patch's keys and values, and calls step(first, count, partial) for each 32 of them.
template <typename T, int D, typename Step>
__device__ __forceinline__ void sweep_keys(const PatchAttention& op, const Share& share,
                                           Tiles& tiles, const Step& step) {
  const Span keys = share.keys(op.patch_size);
  const bool busy = share.own.begin + first_of_warp() < share.own.end;
  int row = row_at(op, keys.begin + threadIdx.x, keys.end);
  for (int begin = keys.begin; begin < keys.end; begin += kTile) {
    const auto value = load_part<T, D>(op, row, kValue, share.head);
    const auto key = load_part<T, D>(op, row, kKey, share.head);
    row = row_at(op, begin + kTile + threadIdx.x, keys.end);
    __syncthreads();
    key.stage(tiles.rows[0][threadIdx.x]);
    value.stage(tiles.rows[1][threadIdx.x]);
    __syncthreads();
    if (!busy) continue;
    const int count = min(kTile, keys.end - begin);
    int first = 0;
#pragma unroll 2
    for (; first + 32 <= count; first += 32) step(first, 32, std::false_type{});
    if (first < count) step(first, count - first, std::true_type{});
  }
  __syncthreads();
}

// The fragments of the warp's own 32 rows, of which each lane brings one.
template <int D>
__device__ __forceinline__ void to_fragments(const Words<D>& words, uint16_t (*tile)[kStride],
                                             Fragment<D> (&fragments)[2]) {
  words.stage(tile[threadIdx.x]);
  __syncwarp();
#pragma unroll
  for (int m = 0; m < 2; ++m) fragments[m] = load_fragment<D>(tile + first_of_warp() + 16 * m);
}

template <typename T, int D>
__global__ void __launch_bounds__(kTile, 2) attend(PatchAttention op, PatchAttentionResult result) {
  __shared__ Tiles tiles;
  const Share share = find_share(op, blockIdx.x, kTile);
  if (share.own.begin >= share.own.end) return;
  const int row = row_at(op, share.own.begin + threadIdx.x, share.own.end);
  Fragment<D> queries[2];
  to_fragments(load_part<T, D>(op, row, kQuery, share.head), tiles.rows[0], queries);

  float sums[2][kGroups<D>][4] = {}, totals[2][4] = {};
  float maxima[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};  // of rows lane / 4 + 8 r
  const uint32_t ones = pack_pair<T>(1, 1);
  sweep_keys<T, D>(op, share, tiles, [&](int first, int count, auto partial) {
    float scores[2][2][2][4];  // by 16 keys, then by 16 queries
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto keys = load_fragment<D>(tiles.rows[0] + first + 16 * n);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        start_scores<decltype(partial)::value>(scores[n][m], count - 16 * n);
        add_dots<T>(scores[n][m], queries[m], keys);
      }
    }
    float highest[4];
    bool outgrown = false;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      highest[r] = scores[0][r / 2][0][r % 2 * 2];
#pragma unroll
      for (int i = 1; i < 8; ++i) {
        highest[r] = fmaxf(highest[r], scores[i / 4][r / 2][i / 2 % 2][r % 2 * 2 + i % 2]);
      }
      outgrown |= fmaf(highest[r], kScaleInBits<D>, -maxima[r]) > kHeadroom;
    }
    if (__any_sync(kAllLanes, outgrown)) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        float top = fmaxf(highest[r], __shfl_xor_sync(kAllLanes, highest[r], 1));
        top = fmaxf(maxima[r], kScaleInBits<D> * fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2)));
        const float shrink = power_of_two(maxima[r] - top);
        maxima[r] = top;
        totals[r / 2][r % 2 * 2] *= shrink;
#pragma unroll
        for (int i = 0; i < 2 * kGroups<D>; ++i) sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= shrink;
      }
    }
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const auto values = load_fragment<D, true>(tiles.rows[1] + first + 16 * n);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& score = scores[n][m][i / 4][i % 4];
          score = power_of_two(fmaf(score, kScaleInBits<D>, -maxima[2 * m + i / 2 % 2]));
        }
        const auto weights = as_weights<T>(scores[n][m]);
        add_weighted<T>(sums[m], weights, values);
        mma<T>(totals[m], weights.words[0], weights.words[1], ones, ones);
      }
    }
  });

  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float total = totals[r / 2][r % 2 * 2], inverse = __fdividef(1, total);
#pragma unroll
    for (int i = 0; i < 2 * kGroups<D>; ++i) sums[r / 2][i / 2][r % 2 * 2 + i % 2] *= inverse;
    const int place = share.own.begin + first_of_warp() + lane / 4 + 8 * r;
    if (lane % 4 == 0 && place < share.own.end) {
      result.log_sums[int64_t{share.head} * op.rows + place] = maxima[r] + __log2f(total);
    }
  }
  const auto attended = narrow<T>(own_row<D>(sums, tiles.results + first_of_warp()));
  if (row >= 0) attended.store(result.attended, int64_t{row} * op.heads + share.head);
}

template <typename T, int D>
__device__ __forceinline__ void store_gradient(const float (&sums)[2][kGroups<D>][4], Tiles& tiles,
                                               const PatchAttention& op, int row, Part part,
                                               int head, void* grad_qkv) {
  auto values = own_row<D>(sums, tiles.results + first_of_warp());
  if (row < 0) return;
  if (part != kValue) undo_scores(values, op, row);
  narrow<T>(values).store(grad_qkv, head_in_qkv(op, row, part, head));
}

// Also leaves `shifts` (H, P): minus the dot product of each result with its gradient.
template <typename T, int D>
__global__ void __launch_bounds__(kTile, 2)
    differentiate_queries(PatchAttention op, PatchAttentionUpstream upstream, float* shifts,
                          void* grad_qkv) {
  __shared__ Tiles tiles;
  const Share share = find_share(op, blockIdx.x, kTile);
  if (share.own.begin >= share.own.end) return;
  const int row = row_at(op, share.own.begin + threadIdx.x, share.own.end);
  const int64_t head = int64_t{row} * op.heads + share.head;
  const auto grad = Words<D>::load(op, upstream.grad, row, head);
  const auto left = widen<T>(grad);
  const auto right = widen<T>(Words<D>::load(op, upstream.attended, row, head));
  Fragment<D> queries[2], grads[2];
  to_fragments(load_part<T, D>(op, row, kQuery, share.head), tiles.rows[0], queries);
  to_fragments(grad, tiles.rows[1], grads);

  float own_shift = 0, own_log_sum = 0, shift[4], log_sum[4];
  if (row >= 0) {
#pragma unroll
    for (int i = 0; i < D; ++i) own_shift -= left[i] * right[i];
    const int64_t slot = int64_t{share.head} * op.rows + share.own.begin + threadIdx.x;
    shifts[slot] = own_shift;
    own_log_sum = upstream.log_sums[slot];
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    shift[r] = __shfl_sync(kAllLanes, own_shift, threadIdx.x % kWarp / 4 + 8 * r);
    log_sum[r] = __shfl_sync(kAllLanes, own_log_sum, threadIdx.x % kWarp / 4 + 8 * r);
  }

  float sums[2][kGroups<D>][4] = {};
  sweep_keys<T, D>(op, share, tiles, [&](int first, int count, auto partial) {
#pragma unroll
    for (int n = 0; n < 32; n += 16) {
      const auto keys = load_fragment<D>(tiles.rows[0] + first + n);
      const auto values = load_fragment<D>(tiles.rows[1] + first + n);
      const auto transposed_keys = load_fragment<D, true>(tiles.rows[0] + first + n);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        float scores[2][4], slopes[2][4];
        start_scores<decltype(partial)::value>(scores, count - n);
        add_dots<T>(scores, queries[m], keys);
#pragma unroll
        for (int i = 0; i < 8; ++i) slopes[i / 4][i % 4] = shift[2 * m + i / 2 % 2];
        add_dots<T>(slopes, grads[m], values);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          slopes[i / 4][i % 4] *= power_of_two(
              fmaf(scores[i / 4][i % 4], kScaleInBits<D>, -log_sum[2 * m + i / 2 % 2]));
        }
        add_weighted<T>(sums[m], as_weights<T>(slopes), transposed_keys);
      }
    }
  });
  store_gradient<T, D>(sums, tiles, op, row, kQuery, share.head, grad_qkv);
}

template <typename T, int D>
__global__ void __launch_bounds__(kTile, 2)
    differentiate_keys(PatchAttention op, PatchAttentionUpstream upstream, const float* shifts,
                       void* grad_qkv) {
  __shared__ Tiles tiles;
  __shared__ Pack<float, 4> pairs[kTile / 2];  // of two queries: their log sums, then their shifts
  const Share share = find_share(op, blockIdx.x, kTile);
  if (share.own.begin >= share.own.end) return;
  const int own = row_at(op, share.own.begin + threadIdx.x, share.own.end);
  Fragment<D> keys[2], values[2];
  to_fragments(load_part<T, D>(op, own, kKey, share.head), tiles.rows[0], keys);
  to_fragments(load_part<T, D>(op, own, kValue, share.head), tiles.rows[1], values);

  float key_sums[2][kGroups<D>][4] = {}, value_sums[2][kGroups<D>][4] = {};
  const int warp_begin = share.own.begin + first_of_warp();
  // Keys before `first_key` are hidden from these queries, if `partial`.
  const auto sweep_queries = [&](Span span, int first_key, auto partial) {
    const int hidden = first_key - warp_begin - static_cast<int>(threadIdx.x % kWarp / 4);
    int row = row_at(op, span.begin + threadIdx.x, span.end);
    for (int begin = span.begin; begin < span.end; begin += kTile) {
      const int64_t slot = int64_t{share.head} * op.rows + begin + threadIdx.x;
      const float log_sum = row >= 0 ? upstream.log_sums[slot] : INFINITY;
      const float shift = row >= 0 ? shifts[slot] : 0;
      const auto grad =
          Words<D>::load(op, upstream.grad, row, int64_t{row} * op.heads + share.head);
      const auto query = load_part<T, D>(op, row, kQuery, share.head);
      row = row_at(op, begin + kTile + threadIdx.x, span.end);
      __syncthreads();
      query.stage(tiles.rows[0][threadIdx.x]);
      grad.stage(tiles.rows[1][threadIdx.x]);
      pairs[threadIdx.x / 2][threadIdx.x % 2] = log_sum;
      pairs[threadIdx.x / 2][threadIdx.x % 2 + 2] = shift;
      __syncthreads();
      const int count = warp_begin < share.own.end ? min(kTile, span.end - begin) : 0;
#pragma unroll 2
      for (int first = 0; first < count; first += 16) {
        const auto queries = load_fragment<D>(tiles.rows[0] + first);
        const auto grads = load_fragment<D>(tiles.rows[1] + first);
        const auto transposed_queries = load_fragment<D, true>(tiles.rows[0] + first);
        const auto transposed_grads = load_fragment<D, true>(tiles.rows[1] + first);
        const Pack<float, 4> columns[2] = {pairs[first / 2 + threadIdx.x % 4],
                                           pairs[first / 2 + threadIdx.x % 4 + 4]};
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          float scores[2][4], slopes[2][4];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const bool is_hidden = decltype(partial)::value && 16 * m + i / 2 % 2 * 8 < hidden;
            scores[i / 4][i % 4] = is_hidden ? -INFINITY : 0.f;
            slopes[i / 4][i % 4] = columns[i / 4][2 + i % 2];
          }
          add_dots<T>(scores, keys[m], queries);
          add_dots<T>(slopes, values[m], grads);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& score = scores[i / 4][i % 4];
            score = power_of_two(fmaf(score, kScaleInBits<D>, -columns[i / 4][i % 2]));
            slopes[i / 4][i % 4] *= score;
          }
          add_weighted<T>(value_sums[m], as_weights<T>(scores), transposed_grads);
          add_weighted<T>(key_sums[m], as_weights<T>(slopes), transposed_queries);
        }
      }
    }
  };
  sweep_queries(share.patch, 0, std::false_type{});
  const int first_lent = share.cloud.end - op.patch_size;  // to the cloud's last patch
  if (share.patch.end < share.cloud.end && first_lent < share.own.end) {
    sweep_queries({share.patch.end, share.cloud.end}, first_lent, std::true_type{});
  }
  __syncthreads();
  store_gradient<T, D>(key_sums, tiles, op, own, kKey, share.head, grad_qkv);
  store_gradient<T, D>(value_sums, tiles, op, own, kValue, share.head, grad_qkv);
}

}  // namespace
}  // namespace attention

using namespace attention;

void patch_attention(const PatchAttention& op, PatchAttentionResult result, CudaRuntime& runtime) {
  dispatch_head(op, [&]<typename T, int D>() {
    launch(attend<T, D>, {count_blocks(op, kTile), kTile}, runtime, op, result);
  });
}

void patch_attention_backward(const PatchAttention& op, PatchAttentionUpstream upstream,
                              void* grad_qkv, CudaRuntime& runtime) {
  if (differentiate_whole_patches(op, upstream, grad_qkv, runtime)) return;
  float* shifts = runtime.scratch<float>(int64_t{op.heads} * op.rows);
  const Grid grid{count_blocks(op, kTile), kTile};
  dispatch_head(op, [&]<typename T, int D>() {
    launch(differentiate_queries<T, D>, grid, runtime, op, upstream, shifts, grad_qkv);
    launch(differentiate_keys<T, D>, grid, runtime, op, upstream, shifts, grad_qkv);
  });
}

}  // namespace layerzoo
