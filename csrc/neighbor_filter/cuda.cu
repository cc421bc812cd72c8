// Forward, a thread walks the slots of V points. Backward, a warp takes one slot of a piece of the
// points, so that it sums for a single tap and slope. Both read each map once.
#include "common/cuda.cuh"
#include "neighbor_filter/neighbor_filter.h"

namespace layerzoo {
namespace {

template <typename T, int V, typename W = Wide<T>>
__global__ void filter_points(const __grid_constant__ NeighborFilter op, T* result) {
  const int64_t first = global_thread() * V, row = first / op.points, point = first % op.points;
  if (row >= op.result_rows()) return;
  const FilterRow<T> in(op, row);
  W sums[V] = {};
#pragma unroll 4
  for (int64_t slot = 0; slot < op.k; ++slot) {
    const auto values = load_pack<V>(in.map + slot * op.points + point);
    const auto offsets = load_pack<V>(in.offsets + slot * op.points + point);
    const W tap = in.taps[slot], slope = in.slopes[slot];
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] += W(values[i]) * (tap + slope * offsets[i]);
  }
  Pack<T, V> means;
#pragma unroll
  for (int i = 0; i < V; ++i) means[i] = T(sums[i] / op.k);
  store_pack(result + first, means);
}

template <typename T, int V, typename W = Wide<T>>
__global__ void differentiate_pieces(const __grid_constant__ NeighborFilter op,
                                     const __grid_constant__ FilterGradient grads,
                                     WeightSums<W>* sums) {
  const int64_t warp = global_thread() / kWarp, slot = warp % op.k;
  const int64_t row = warp / op.k % op.result_rows(), piece = warp / op.k / op.result_rows();
  const int64_t begin = piece * kFilterPiece, end = min(begin + kFilterPiece, op.points);
  if (begin >= end) return;
  const FilterRow<T> in(op, row);
  const T* __restrict__ upstream = static_cast<const T*>(grads.upstream) + row * op.points;
  const T* __restrict__ map = in.map + slot * op.points;
  const W* __restrict__ all_offsets = in.offsets + slot * op.points;
  T* __restrict__ gradient = static_cast<T*>(grads.maps[in.axis]) + in.in_map + slot * op.points;
  const W share = W{1} / op.k, tap = share * in.taps[slot], slope = share * in.slopes[slot];

  WeightSums<W> own;
#pragma unroll 4
  for (int64_t point = begin + threadIdx.x % kWarp * V; point < end; point += kWarp * V) {
    const auto grad = load_pack<V>(upstream + point), values = load_pack<V>(map + point);
    const auto offsets = load_pack<V>(all_offsets + point);
    Pack<T, V> result;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const W product = W(grad[i]) * W(values[i]);
      own.tap += product;
      own.slope += product * offsets[i];
      result[i] = T(W(grad[i]) * (tap + slope * offsets[i]));
    }
    store_pack(gradient + point, result);
  }
  own = {share * warp_sum(own.tap), share * warp_sum(own.slope)};
  if (threadIdx.x % kWarp == 0) sums[warp] = own;
}

template <typename W>
__global__ void add_all_parts(const NeighborFilter op, const FilterGradient grads,
                              const WeightSums<W>* sums, int64_t parts) {
  if (global_thread() < op.weights()) add_parts(op, grads, sums, parts, global_thread());
}

// Results are fresh, and so aligned.
bool reads_by_fours(const NeighborFilter& op, const void* upstream = nullptr) {
  const auto inputs = {op.maps[0], op.maps[1], op.maps[2], op.offsets, upstream};
  return op.points % 4 == 0 &&
         std::ranges::all_of(inputs, [](const void* input) { return is_aligned(input, 16); });
}

}  // namespace

void filter_neighbors(const NeighborFilter& op, void* result, CudaRuntime& runtime) {
  const bool by_fours = reads_by_fours(op);
  dispatch(op.dtype, [&]<typename T>() {
    launch(by_fours ? filter_points<T, 4> : filter_points<T, 1>,
           thread_per_item(op.result_rows() * op.points / (by_fours ? 4 : 1)), runtime, op,
           static_cast<T*>(result));
  });
}

void filter_backward(const NeighborFilter& op, const FilterGradient& grads, CudaRuntime& runtime) {
  const int64_t parts = op.clouds * ceil_div(op.points, kFilterPiece);
  const bool by_fours = reads_by_fours(op, grads.upstream);
  dispatch(op.dtype, [&]<typename T>() {
    auto* sums = runtime.scratch<WeightSums<Wide<T>>>(parts * op.weights());
    launch(by_fours ? differentiate_pieces<T, 4> : differentiate_pieces<T, 1>,
           thread_per_item(parts * op.weights() * kWarp), runtime, op, grads, sums);
    launch(add_all_parts<Wide<T>>, thread_per_item(op.weights(), 64), runtime, op, grads, sums,
           parts);
  });
}

}  // namespace layerzoo
