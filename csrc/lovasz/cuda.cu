// One radix sort ranks the errors of all classes. A block then takes a tile of one class's ranks:
// first to count its hits (rows of that class), and then, knowing those before it, to weigh them.
#include <cassert>

#include "common/cuda.cuh"
#include "lovasz/lovasz.h"
#include "primitives/sort.cuh"

namespace layerzoo {
namespace {

constexpr int kThreads = 1024;  // and ranks in a tile
constexpr int kErrorBits = 30;
constexpr uint32_t kBitsOfOne = 0x3f800000, kLast = (1u << kErrorBits) - 1;

__device__ float error_of(const Lovasz& op, int row, int label, bool is_hit) {
  return fabsf(is_hit - op.probabilities[int64_t{row} * op.classes + label]);
}

// An entry is a row, then a bit for being ignored and one for being a hit.
__global__ void make_keys(Lovasz op, uint64_t* keys, int* entries) {
  const int64_t item = global_thread();
  if (item >= int64_t{op.rows} * op.classes) return;
  const int row = static_cast<int>(item) / op.classes, label = static_cast<int>(item) % op.classes;
  const int64_t target = op.target[row];
  const bool is_ignored = target == op.ignore_index, is_hit = !is_ignored && target == label;
  assert((is_ignored || (target >= 0 && target < op.classes)) && "target is out of range");
  const uint32_t bits = min(__float_as_uint(error_of(op, row, label, is_hit)), kBitsOfOne);
  keys[item] = uint64_t(label) << kErrorBits | (is_ignored ? kLast : kBitsOfOne - bits);
  entries[item] = row << 2 | is_ignored << 1 | is_hit;
}

struct Ranked {
  const int* entries;  // (C, R)
  int tiles;           // of a class
  int* tile_hits;      // (C, tiles)
  int* class_hits;     // (C,)

  __device__ int label() const { return blockIdx.x / tiles; }
  __device__ int tile() const { return blockIdx.x % tiles; }
  __device__ int rank() const { return tile() * kThreads + threadIdx.x; }
  __device__ int entry(int rows) const {
    return rank() < rows ? entries[int64_t{label()} * rows + rank()] : 0;
  }
};

__global__ void __launch_bounds__(kThreads) count_hits(Lovasz op, Ranked ranked) {
  const int hits = __syncthreads_count(ranked.entry(op.rows) & 1);
  if (threadIdx.x > 0) return;
  ranked.tile_hits[blockIdx.x] = hits;
  if (hits > 0) atomicAdd(ranked.class_hits + ranked.label(), hits);
}

__global__ void __launch_bounds__(kThreads) weigh(Lovasz op, Ranked ranked, float* partials) {
  const int label = ranked.label(), rank = ranked.rank(), entry = ranked.entry(op.rows);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const bool is_hit = entry & 1, counts = rank < op.rows && !(entry & 2);
  const float error = counts ? error_of(op, entry >> 2, label, is_hit) : 0;

  __shared__ int warp_hits[kWarp];
  const unsigned hits = __ballot_sync(kAllLanes, is_hit);
  if (lane == 0) warp_hits[warp] = __popc(hits);
  int earlier = 0, present = 0;
  for (int i = threadIdx.x; i < ranked.tile(); i += kThreads) {
    earlier += ranked.tile_hits[label * ranked.tiles + i];
  }
  for (int i = lane; i < op.classes; i += kWarp) present += ranked.class_hits[i] > 0;
  present = warp_sum(present);
  earlier = block_sum(earlier);
  earlier += warp_sum(lane < warp ? warp_hits[lane] : 0) + __popc(hits & ((1u << lane) - 1));

  // The difference of two Jaccard losses, in a form that doesn't cancel.
  const int total = ranked.class_hits[label];
  const float joined = total + rank - earlier;
  float weight = 0;
  if (counts && total > 0) {
    weight = (is_hit ? 1 : (total - earlier) / (joined + 1)) / (joined * present);
  }
  if (rank < op.rows)
    op.slopes[int64_t{entry >> 2} * op.classes + label] = is_hit ? -weight : weight;
  const float loss = block_sum(weight * error);
  if (threadIdx.x == 0) partials[blockIdx.x] = loss;
}

__global__ void __launch_bounds__(kThreads) finish(const float* partials, int count, float* loss) {
  float total = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) total += partials[i];
  total = block_sum(total);
  if (threadIdx.x == 0) *loss = total;
}

}  // namespace

void lovasz(const Lovasz& op, CudaRuntime& runtime) {
  const int64_t count = int64_t{op.rows} * op.classes;
  if (count == 0) return clear(op.loss, sizeof(float), runtime);
  uint64_t* keys = runtime.scratch<uint64_t>(2 * count);
  int* entries = runtime.scratch<int>(2 * count);
  launch(make_keys, thread_per_item(count), runtime, op, keys, entries);
  int bits = kErrorBits;
  while ((op.classes - 1) >> (bits - kErrorBits)) ++bits;

  const int tiles = ceil_div(op.rows, kThreads), blocks = tiles * op.classes;
  const Ranked ranked{sort_rows(keys, entries, count, bits, runtime), tiles,
                      runtime.scratch<int>(blocks), runtime.scratch<int>(op.classes)};
  float* partials = runtime.scratch<float>(blocks);
  clear(ranked.class_hits, op.classes * sizeof(int), runtime);
  launch(count_hits, {blocks, kThreads}, runtime, op, ranked);
  launch(weigh, {blocks, kThreads}, runtime, op, ranked, partials);
  launch(finish, {1, kThreads}, runtime, partials, blocks, op.loss);
}

}  // namespace layerzoo
