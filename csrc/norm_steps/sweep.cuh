// Runs a step on a GPU. A thread keeps the same V channels, and so their constants and sums, in
// registers while it strides over the items. Blocks leave partial sums for a second, small kernel.
#pragma once

#include "common/cuda.cuh"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

constexpr int kSweepThreads = 256;

// A block is `height` items by `width` lanes, and the grid is `stripes` by `columns` blocks.
struct Tiling {
  int width, height, columns, stripes;
};

// With a single stripe, the block's sums are the whole ones, and it finishes them itself.
template <typename Step, typename Total>
__device__ void write_sums(typename Step::Totals& sums, Tiling tiling, int64_t channels,
                           typename Step::Number* partial, const Total& total) {
  constexpr int V = Step::kWidth;
  __shared__ typename Step::Number staged[Step::kSums][kSweepThreads * V];
  const int span = tiling.width * V;
  const int64_t channel = int64_t{blockIdx.x % tiling.columns} * span + threadIdx.x;
  const int64_t stripe = blockIdx.x / tiling.columns;
  LZ_EACH(row, Step::kSums) { LZ_EACH(i, V) staged[row][threadIdx.x * V + i] = sums[row][i]; }
  __syncthreads();
  if (threadIdx.x >= span || channel >= channels) return;
  typename Step::Number own[Step::kSums] = {};
#pragma unroll 8
  for (int line = 0; line < tiling.height; ++line) {
    LZ_EACH(row, Step::kSums) own[row] += staged[row][line * span + threadIdx.x];
  }
  if (tiling.stripes == 1) {
    double whole[Step::kSums];
    LZ_EACH(row, Step::kSums) whole[row] = own[row];
    total(channel, whole);
  } else {
    LZ_EACH(row, Step::kSums) partial[(stripe * Step::kSums + row) * channels + channel] = own[row];
  }
}

template <typename Step, typename Total>
__global__ void __launch_bounds__(kSweepThreads, 2)
    sweep_items(const __grid_constant__ Step step, Extent extent, Tiling tiling,
                typename Step::Number* partial, const __grid_constant__ Total total) {
  const int line = threadIdx.x / tiling.width;
  const int64_t lane =
      int64_t{blockIdx.x % tiling.columns} * tiling.width + threadIdx.x % tiling.width;
  const int64_t channel = lane * Step::kWidth;
  typename Step::Totals sums;

  if (line < tiling.height && channel < extent.channels) {
    const auto constants = step.prepare(channel);
    const int tile = tiling.height * Step::kBatch;
    for (int64_t first = int64_t{blockIdx.x / tiling.columns} * tile + line; first < extent.items;
         first += int64_t{tiling.stripes} * tile) {
      // A pass that sums follows the kernel that wrote its input, whose last rows are still in
      // the L2 cache; it ends where the next pass starts.
      const auto item_at = [&](int64_t at) { return Step::kSums > 0 ? extent.items - 1 - at : at; };
      decltype(step.fetch(0, 0)) fetched[Step::kBatch];
      LZ_EACH(i, Step::kBatch) {
        const int64_t at = first + i * tiling.height;
        fetched[i] = step.fetch(item_at(at < extent.items ? at : first), channel);
      }
      LZ_EACH(i, Step::kBatch) {
        const int64_t at = first + i * tiling.height;
        if (i == 0 || at < extent.items)
          step.finish(constants, fetched[i], item_at(at), channel, sums);
      }
    }
  }
  if constexpr (Step::kSums > 0) {
    if (is_needed(total)) write_sums<Step>(sums, tiling, extent.channels, partial, total);
  }
}

constexpr int kTotalChannels = 8, kTotalThreads = 512;

template <int kSums, typename W, typename Total>
__global__ void __launch_bounds__(kTotalThreads)
    add_partial_sums(const W* partial, int stripes, int64_t channels, Total total) {
  constexpr int kWarps = kTotalThreads / kWarp;
  __shared__ double per_warp[kSums][kWarps][kTotalChannels];
  const int column = threadIdx.x % kTotalChannels;
  const int64_t channel = int64_t{blockIdx.x} * kTotalChannels + column;

  double sums[kSums] = {};
  if (channel < channels) {
#pragma unroll 4
    for (int stripe = threadIdx.x / kTotalChannels; stripe < stripes;
         stripe += kTotalThreads / kTotalChannels) {
      LZ_EACH(row, kSums) sums[row] += partial[(stripe * kSums + row) * channels + channel];
    }
  }
  LZ_EACH(row, kSums) {
    for (int step = kTotalChannels; step < kWarp; step *= 2) {
      sums[row] += __shfl_xor_sync(kAllLanes, sums[row], step);
    }
    if (threadIdx.x % kWarp < kTotalChannels)
      per_warp[row][threadIdx.x / kWarp][column] = sums[row];
  }
  __syncthreads();
  if (threadIdx.x >= kTotalChannels || channel >= channels) return;
  LZ_EACH(row, kSums) {
    for (int warp = 1; warp < kWarps; ++warp) sums[row] += per_warp[row][warp][column];
  }
  total(channel, sums);
}

// `partial` is (stripes, kSums, C).
template <int kSums, typename W, typename Total>
void finish_sums(const W* partial, int stripes, int64_t channels, CudaRuntime& runtime,
                 const Total& total) {
  if (!is_needed(total)) return;
  launch(add_partial_sums<kSums, W, Total>, {ceil_div(channels, kTotalChannels), kTotalThreads},
         runtime, partial, stripes, channels, total);
}

template <typename Step, typename Total>
Tiling tiling_for(Extent extent) {
  static const int blocks_per_multiprocessor = [] {
    int blocks;
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, sweep_items<Step, Total>,
                                                             kSweepThreads, 0));
    return blocks;
  }();
  const int64_t lanes = extent.channels / Step::kWidth;
  const int columns = ceil_div(lanes, kWarp), width = ceil_div(lanes, columns);
  const int height = kSweepThreads / width;
  const int64_t tiles = ceil_div(extent.items, height * Step::kBatch);
  // A few tiles take less time in one block than a second kernel does.
  if (Step::kSums > 0 && tiles > 0 && tiles * extent.depth <= 4) return {width, height, columns, 1};
  const int64_t resident = std::max(1, multiprocessors() * blocks_per_multiprocessor / columns);
  return {width, height, columns, static_cast<int>(std::min(tiles, resident))};
}

template <typename Step, typename Total = NoTotal>
void sweep(const Step& step, Extent extent, CudaRuntime& runtime, const Total& total = {}) {
  using W = typename Step::Number;
  if (extent.channels == 0) return;
  const Tiling tiling = tiling_for<Step, Total>(extent);
  W* partial = nullptr;
  if (Step::kSums > 0 && tiling.stripes != 1 && is_needed(total))
    partial = runtime.scratch<W>(tiling.stripes * Step::kSums * extent.channels);
  launch(sweep_items<Step, Total>, {int64_t{tiling.stripes} * tiling.columns, kSweepThreads},
         runtime, step, extent, tiling, partial, total);
  if constexpr (Step::kSums > 0) {
    if (tiling.stripes == 1) return;
    finish_sums<Step::kSums>(partial, tiling.stripes, extent.channels, runtime, total);
  }
}

}  // namespace layerzoo::batch_norm
