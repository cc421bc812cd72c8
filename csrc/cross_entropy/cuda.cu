// Few classes: a block copies a tile of rows through shared memory, so that global accesses stay
// coalesced, and a thread takes a row. Many classes: a warp takes a row. The sum over rows has two
// stages with a fixed order, so it always repeats.
#include "common/cuda.cuh"
#include "cross_entropy/row.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 128;
constexpr int kMostTileBytes = 24 * 1024;

struct OneWarp {
  static constexpr int kSize = kWarp;
  LZ_INLINE static int member() {
#ifdef __CUDA_ARCH__
    return threadIdx.x % kWarp;
#else
    return 0;
#endif
  }
  template <typename T>
  __device__ static T sum(T value) {
    return warp_sum(value);
  }
  template <typename T>
  __device__ static T max(T value) {
    for (int step = kWarp / 2; step > 0; step /= 2) {
      value = fmax(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }
};

template <typename T>
__device__ __forceinline__ void copy_tile(T* destination, const T* source, int count) {
  constexpr int kWidth = kPackWidth<T>;
  const auto addresses =
      reinterpret_cast<uintptr_t>(destination) | reinterpret_cast<uintptr_t>(source);
  const int in_packs = addresses % 16 == 0 ? count / kWidth * kWidth : 0;
#pragma unroll 4
  for (int i = threadIdx.x * kWidth; i < in_packs; i += kThreads * kWidth) {
    store_pack(destination + i, load_pack<kWidth>(source + i));
  }
  for (int i = in_packs + threadIdx.x; i < count; i += kThreads) destination[i] = source[i];
}

// The rows that a block holds at a time.
template <typename Team, typename T>
struct Tile {
  static constexpr int kRows = kThreads / Team::kSize;
  static constexpr bool kIsStaged = Team::kSize == 1;
  int64_t row;     // this thread's
  int64_t offset;  // of the tile in the logits
  int64_t size;
  const T* logits;  // this thread's row

  __device__ Tile(const CrossEntropy& loss, int64_t tile)
      : row(tile * kRows + threadIdx.x / Team::kSize),
        offset(tile * kRows * loss.classes),
        size(min(int64_t{kRows}, loss.rows - tile * kRows) * loss.classes),
        logits(static_cast<const T*>(loss.logits) + row * loss.classes) {
    if constexpr (kIsStaged) {
      __syncthreads();
      copy_tile(dynamic_shared<T>(), static_cast<const T*>(loss.logits) + offset, size);
      __syncthreads();
      logits = dynamic_shared<T>() + threadIdx.x * int(loss.classes);
    }
  }
};

template <typename Team, typename T>
__global__ void __launch_bounds__(kThreads)
    sum_rows(const CrossEntropy loss, CrossEntropyResult result, WeightedLoss<double>* partial) {
  WeightedLoss<Wide<T>> sum;
  for (int64_t i = blockIdx.x; i * Tile<Team, T>::kRows < loss.rows; i += gridDim.x) {
    const Tile<Team, T> tile(loss, i);
    if (tile.row >= loss.rows) continue;
    const auto term = row_loss<Team>(loss, tile.row, tile.logits, result);
    if (Team::member() == 0) sum += term;
  }
  const WeightedLoss<double> total{block_sum(sum.loss), block_sum(sum.weight)};
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

template <typename W>
__global__ void finish_sum(const CrossEntropy loss, const WeightedLoss<double>* partial, int count,
                           CrossEntropyResult result) {
  WeightedLoss<double> sum;
  for (int i = threadIdx.x; i < count; i += blockDim.x) sum += partial[i];
  sum = {block_sum(sum.loss), block_sum(sum.weight)};
  if (threadIdx.x == 0) write_totals<W>(loss, sum, result);
}

// Runs from the end of the logits, which the forward pass left in the L2 cache.
template <typename Team, typename T>
__global__ void __launch_bounds__(kThreads)
    differentiate(const CrossEntropy loss, CrossEntropyUpstream upstream, T* grad_logits) {
  const Tile<Team, T> tile(loss, gridDim.x - 1 - blockIdx.x);
  T* gradient =
      tile.kIsStaged ? const_cast<T*>(tile.logits) : grad_logits + tile.row * loss.classes;
  if (tile.row < loss.rows) row_gradient<Team>(loss, tile.row, tile.logits, upstream, gradient);
  if constexpr (Tile<Team, T>::kIsStaged) {
    __syncthreads();
    copy_tile(grad_logits + tile.offset, dynamic_shared<T>(), tile.size);
  }
}

// Calls body<Team, T>(grid), with a block for each tile.
template <typename Body>
void with_tiles(const CrossEntropy& loss, const Body& body) {
  dispatch(loss.dtype, [&]<typename T>() {
    const size_t bytes = kThreads * loss.classes * sizeof(T);
    if (bytes <= kMostTileBytes) {
      body.template operator()<OneThread, T>(Grid{ceil_div(loss.rows, kThreads), kThreads, bytes});
    } else {
      body.template operator()<OneWarp, T>(Grid{ceil_div(loss.rows, kThreads / kWarp), kThreads});
    }
  });
}

}  // namespace

void cross_entropy(const CrossEntropy& loss, CrossEntropyResult result, CudaRuntime& runtime) {
  with_tiles(loss, [&]<typename Team, typename T>(Grid grid) {
    grid.blocks = std::min<int64_t>(grid.blocks, 4096);
    auto* partial = runtime.scratch<WeightedLoss<double>>(grid.blocks);
    launch(sum_rows<Team, T>, grid, runtime, loss, result, partial);
    launch(finish_sum<Wide<T>>, {1, 1024}, runtime, loss, partial, int(grid.blocks), result);
  });
}

void cross_entropy_backward(const CrossEntropy& loss, CrossEntropyUpstream upstream,
                            void* grad_logits, CudaRuntime& runtime) {
  with_tiles(loss, [&]<typename Team, typename T>(Grid grid) {
    launch(differentiate<Team, T>, grid, runtime, loss, upstream, static_cast<T*>(grad_logits));
  });
}

}  // namespace layerzoo
