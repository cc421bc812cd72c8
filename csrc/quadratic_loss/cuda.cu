// Both passes stream through memory in 16-byte packs. The sum has two stages with a fixed order,
// so it always repeats.
#include "common/rows.cuh"
#include "quadratic_loss/quadratic_loss.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksPerThread = 4;

// Calls body(i, differences) for the block's packs, where i is a pack's first value. `tile` counts
// stretches of kThreads * kPacksPerThread packs; values past the last whole pack are left out.
template <typename T, int V, typename Body>
__device__ __forceinline__ void for_packs(const QuadraticLoss& loss, int64_t tile,
                                          const Body& body) {
  const int64_t first = (tile * kThreads * kPacksPerThread + threadIdx.x) * V;
  Pack<T, V> inputs[kPacksPerThread], targets[kPacksPerThread] = {};
#pragma unroll
  for (int j = 0; j < kPacksPerThread; ++j) {
    const int64_t i = first + j * kThreads * V;
    if (i + V > loss.count) break;
    inputs[j] = load_pack<V>(static_cast<const T*>(loss.input) + i);
    if (loss.target) targets[j] = load_pack<V>(static_cast<const T*>(loss.target) + i);
  }
#pragma unroll
  for (int j = 0; j < kPacksPerThread; ++j) {
    const int64_t i = first + j * kThreads * V;
    if (i + V > loss.count) break;
    auto differences = convert<Wide<T>>(inputs[j]);
#pragma unroll
    for (int v = 0; v < V; ++v) differences[v] -= static_cast<Wide<T>>(targets[j][v]);
    body(i, differences);
  }
}

// As for_packs, with the leftover values handed over one by one in tile 0.
template <typename T, int V, typename Body>
__device__ __forceinline__ void for_values(const QuadraticLoss& loss, int64_t tile,
                                           const Body& body) {
  for_packs<T, V>(loss, tile, body);
  const int64_t i = loss.count / V * V + threadIdx.x;
  if (V > 1 && tile == 0 && i < loss.count) {
    const T target = loss.target ? static_cast<const T*>(loss.target)[i] : T{};
    const T input = static_cast<const T*>(loss.input)[i];
    body(i, Pack<Wide<T>, 1>{static_cast<Wide<T>>(input) - static_cast<Wide<T>>(target)});
  }
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads) square(const QuadraticLoss loss, Wide<T>* values) {
  const Wide<T> scale = loss.scale;
  for_values<T, V>(loss, blockIdx.x, [&]<int N>(int64_t i, Pack<Wide<T>, N> pack) {
#pragma unroll
    for (int v = 0; v < N; ++v) pack[v] *= scale * pack[v];
    store_pack(values + i, pack);
  });
}

template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    sum_squares(const QuadraticLoss loss, int64_t tiles, double* partial) {
  Wide<T> sum = 0;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    Wide<T> tile_sum = 0;
    for_values<T, V>(loss, tile, [&]<int N>(int64_t, const Pack<Wide<T>, N>& pack) {
#pragma unroll
      for (int v = 0; v < N; ++v) tile_sum += pack[v] * pack[v];
    });
    sum += tile_sum;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) partial[blockIdx.x] = sum;
}

template <typename T>
__global__ void finish_sum(const double* partial, int count, double factor, T* value) {
  double sum = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) sum += partial[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *value = factor * sum;
}

// Runs from the end of the input, which the forward pass left in the L2 cache.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    differentiate(const QuadraticLoss loss, Wide<T> factor, const Wide<T>* grad, T* grad_input) {
  const bool per_value = loss.reduction == Reduction::kNone;
  const Wide<T> slope = per_value ? factor : factor * *grad;
  for_values<T, V>(loss, gridDim.x - 1 - blockIdx.x, [&]<int N>(int64_t i, Pack<Wide<T>, N> pack) {
#pragma unroll
    for (int v = 0; v < N; ++v) pack[v] *= per_value ? slope * grad[i + v] : slope;
    store_pack(grad_input + i, convert<T>(pack));
  });
}

// Calls body<T, V>(tiles) with the widest packs that the arrays' alignment allows.
template <typename Body>
void with_tiles(const QuadraticLoss& loss, const Body& body) {
  dispatch(loss.dtype, [&]<typename T>() {
    constexpr int kTile = kThreads * kPacksPerThread;
    if (is_aligned(loss.input, 16) && is_aligned(loss.target, 16)) {
      body.template operator()<T, kPackWidth<T>>(ceil_div(loss.count, kTile * kPackWidth<T>));
    } else {
      body.template operator()<T, 1>(ceil_div(loss.count, kTile));
    }
  });
}

}  // namespace

void quadratic_loss(const QuadraticLoss& loss, void* value, CudaRuntime& runtime) {
  with_tiles(loss, [&]<typename T, int V>(int64_t tiles) {
    auto* values = static_cast<Wide<T>*>(value);
    if (loss.reduction == Reduction::kNone) {
      launch(square<T, V>, {tiles, kThreads}, runtime, loss, values);
      return;
    }
    const int blocks = std::min<int64_t>(tiles, 4096);
    double* partial = runtime.scratch<double>(blocks);
    launch(sum_squares<T, V>, {blocks, kThreads}, runtime, loss, tiles, partial);
    launch(finish_sum<Wide<T>>, {1, 1024}, runtime, partial, blocks, loss.factor(), values);
  });
}

void quadratic_loss_backward(const QuadraticLoss& loss, const void* grad, void* grad_input,
                             CudaRuntime& runtime) {
  with_tiles(loss, [&]<typename T, int V>(int64_t tiles) {
    launch(differentiate<T, V>, {tiles, kThreads}, runtime, loss,
           static_cast<Wide<T>>(2 * loss.factor()), static_cast<const Wide<T>*>(grad),
           static_cast<T*>(grad_input));
  });
}

}  // namespace layerzoo
