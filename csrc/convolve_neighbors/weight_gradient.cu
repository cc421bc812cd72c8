// A slot's gradient is a product over the list of its filled entries, so empty ones cost nothing.
// Each slot gets blocks in proportion to its list, and they take its stages in turn. All blocks
// thus sweep the rows at one pace, and find in L2 what another has fetched. A second kernel adds up
// the blocks' sums in a fixed order.
#include "convolve_neighbors/convolve_neighbors.h"
#include "primitives/in_block/scan.cuh"
#include "tile_product/hopper_engine.cuh"
#include "tile_product/warp_engine.cuh"

namespace layerzoo {
namespace {

constexpr int kAdders = 4;  // lanes that share the partial sums of four weights

struct Splitting {
  int slots, sources;
  int64_t list_length;  // 1 + Q
  bool transposed;
  const int2* pairs;
  PieceRows features, grads;
  int height, width;  // C, and N rounded up to whole packs of four
  int row_tiles, column_tiles;
  int splits;      // for all slots together
  void* partials;  // (splits, height, width)
  int2* ranges;    // (K,): each slot's first split, and how many it has

  __device__ int pairs_in(int slot) const { return pairs[slot * list_length].x; }
};

struct Share {
  int slot, part, parts;
};

// Finds the least number of stages a block that makes do with the splits there are, and with it the
// share of this split. Every warp gets the same answer. A spare split has no parts.
__device__ __forceinline__ Share share_of(const Splitting& job, int split, int depth) {
  const int lane = threadIdx.x % kWarp;
  const auto parts_of = [&](int slot, unsigned stages) -> int {
    if (slot >= job.slots) return 0;
    return (max(job.pairs_in(slot), 1) - 1u) / depth / stages + 1;
  };
  unsigned low = 1, high = job.list_length / depth + 1;
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    int needed = 0;
    for (int slot = lane; slot < job.slots; slot += kWarp) {
      needed = min(needed + parts_of(slot, middle), job.splits + 1);
    }
    if (warp_sum(needed) <= job.splits) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  for (int first = 0; first < job.slots; first += kWarp) {
    const int parts = parts_of(first + lane, low);
    const int end = inclusive_warp_scan(parts);
    if (const unsigned later = __ballot_sync(kAllLanes, split < end)) {
      const int owner = __ffs(later) - 1;
      return {first + owner, split - __shfl_sync(kAllLanes, end - parts, owner),
              __shfl_sync(kAllLanes, parts, owner)};
    }
    split -= __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return {0, 0, 0};
}

// Channels past the last are left as they are: they reach only sums that nobody reads.
template <typename Engine, int kExtent>
__device__ __forceinline__ void gather_operand(Piece* operand, const PieceRows& rows,
                                               int first_channel, const int2* pairs,
                                               bool takes_source, int count) {
  using T = typename Engine::T;
#pragma unroll
  for (int i = 0; i < kExtent / Engine::kLinesAtOnce; ++i) {
    const int line = threadIdx.x / kLinePieces + i * Engine::kLinesAtOnce, pair = line % kDepth<T>;
    const int piece =
        first_channel / kPackWidth<T> + line / kDepth<T> * kLinePieces + threadIdx.x % kLinePieces;
    const int row = reinterpret_cast<const int*>(pairs + pair)[takes_source ? 0 : 1];
    if (piece < rows.pieces) {
      copy_or_zero(operand + swizzled(line, threadIdx.x % kLinePieces),
                   rows.data + int64_t{row} * rows.pieces + piece, pair < count);
    }
  }
}

template <typename Engine>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocksPerCore)
    correlate_pairs(const Splitting job) {
  if constexpr (Engine::is_built()) {
    using T = typename Engine::T;
    constexpr int kPairs = kDepth<T>, kAhead = Engine::kAhead;
    const int tiles = job.row_tiles * job.column_tiles;
    const int split = blockIdx.x / tiles, tile = blockIdx.x % tiles;
    const int first_row = tile / job.column_tiles * Engine::kRows;
    const int first_column = tile % job.column_tiles * Engine::kColumns;
    const Share share = share_of(job, split, kPairs);
    if (share.parts == 0) return;
    if (tile == 0 && share.part == 0 && threadIdx.x == 0) {
      job.ranges[share.slot] = {split, share.parts};
    }

    // The pairs of a stage travel with the rows of the stage kAhead before it, through a ring.
    Piece* stages = aligned_shared();
    int2* ring = reinterpret_cast<int2*>(stages + Engine::kStages * Engine::kStagePieces);
    const int2* list = job.pairs + share.slot * job.list_length + 1 + share.part * kPairs;
    const int64_t count = job.pairs_in(share.slot) - share.part * kPairs;
    const int stride = share.parts * kPairs;
    const auto pairs_of = [&](int step) { return ring + step % (2 * kAhead) * kPairs; };
    const auto fetch_pairs = [&](int step) {
      const int64_t place = int64_t{step} * stride + threadIdx.x;
      if (threadIdx.x >= kPairs) return;
      copy_or_zero(pairs_of(step) + threadIdx.x, list + min(place, count - 1), place < count);
    };
    for (int step = 0; step < kAhead; ++step) fetch_pairs(step);
    commit_copies();
    await_copies<0>();
    __syncthreads();

    Engine engine;
    const int steps = (static_cast<unsigned>(count) + stride - 1) / stride;
    run_pipeline(engine, stages, steps, [&](int step, Piece* stage) {
      const int2* pairs = pairs_of(step);
      const int left = count - int64_t{step} * stride;
      if (threadIdx.x < kPairs && pairs[threadIdx.x].x >= max(job.sources, 1)) __trap();
      gather_operand<Engine, Engine::kRows>(stage, job.features, first_row, pairs, !job.transposed,
                                            left);
      gather_operand<Engine, Engine::kColumns>(stage + Engine::kLeftPieces, job.grads, first_column,
                                               pairs, job.transposed, left);
      if (step + kAhead < steps) fetch_pairs(step + kAhead);
    });

    Wide<T>* partial =
        static_cast<Wide<T>*>(job.partials) + int64_t{split} * job.height * job.width;
    store_sums(engine, partial, job.height, job.width, first_row, first_column);
  } else {
    __trap();
  }
}

template <typename T, typename W = Wide<T>>
__global__ void add_partials(const WeightGradient job, const Splitting splitting) {
  constexpr int kPacks = kWarp / kAdders;
  const int lane = threadIdx.x % kWarp, packs = splitting.width / 4;
  const int64_t pack = global_thread() / kWarp * kPacks + lane % kPacks, line = pack / packs;
  const int64_t slot = line / splitting.height, size = int64_t{splitting.height} * splitting.width;
  const int2 range = slot < job.slots ? splitting.ranges[slot] : int2{0, 0};
  const W* partials =
      static_cast<const W*>(splitting.partials) + (range.x - slot) * size + 4 * pack;
  W sums[4] = {};
#pragma unroll 8
  for (int part = lane / kPacks; part < range.y; part += kAdders) {
    const Pack<W, 4> term = load_pack<4>(partials + part * size);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += term[i];
  }
  W own = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (int step = kPacks; step < kWarp; step *= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], step);
    }
    if (i == lane / kPacks) own = sums[i];
  }
  const int column = (pack - line * packs) * 4 + lane / kPacks;
  if (slot < job.slots && column < job.out_channels) {
    job.write<T>(line * job.out_channels + column, own);
  }
}

template <typename Engine>
void correlate_with(const WeightGradient& job, CudaRuntime& runtime) {
  using T = typename Engine::T;
  const int64_t width = round_up(job.out_channels, 4);
  const int64_t row_tiles = ceil_div(job.in_channels, Engine::kRows);
  const int64_t column_tiles = ceil_div(job.out_channels, Engine::kColumns);
  const int64_t tiles = row_tiles * column_tiles;
  // One wave of blocks, but enough for the full slots to have more than the others, and no more
  // than leave each a few stages.
  const int64_t wave = multiprocessors() * Engine::kBlocksPerCore / tiles;
  const int64_t worth_it = job.slots * (1 + job.rows / (32 * kDepth<T>));
  const int64_t splits = std::min(std::max(wave, 2 * job.slots), worth_it);
  const int64_t partials = splits * job.in_channels * width;
  Wide<T>* scratch = runtime.scratch<Wide<T>>(partials + 2 * job.slots);
  const Splitting splitting = {
      .slots = static_cast<int>(job.slots),
      .sources = static_cast<int>(job.sources),
      .list_length = job.rows + 1,
      .transposed = job.transposed,
      .pairs = reinterpret_cast<const int2*>(job.pairs),
      .features = PieceRows::of(job.features, job.dtype, job.transposed ? job.rows : job.sources,
                                job.in_channels, runtime),
      .grads = PieceRows::of(job.grads, job.dtype, job.transposed ? job.sources : job.rows,
                             job.out_channels, runtime),
      .height = static_cast<int>(job.in_channels),
      .width = static_cast<int>(width),
      .row_tiles = static_cast<int>(row_tiles),
      .column_tiles = static_cast<int>(column_tiles),
      .splits = static_cast<int>(splits),
      .partials = scratch,
      .ranges = reinterpret_cast<int2*>(scratch + partials)};
  const size_t bytes = Engine::kStages * Engine::kStagePieces * sizeof(Piece) +
                       2 * Engine::kAhead * kDepth<T> * sizeof(int2);
  launch(correlate_pairs<Engine>, {splits * tiles, Engine::kThreads, bytes}, runtime, splitting);
  launch(add_partials<T>, thread_per_item(job.slots * job.in_channels * width), runtime, job,
         splitting);
}

template <typename T>
void correlate_on_tensor_cores(const WeightGradient& job, Generation generation,
                               CudaRuntime& runtime) {
  const bool is_narrow = std::min(job.in_channels, job.out_channels) <= 64;
  if constexpr (sizeof(T) == 2) {
    if (generation == kHopper) {
      if (is_narrow) return correlate_with<HopperEngine<T, 64, 64, true, 3, 0, 4>>(job, runtime);
      if (round_up(job.out_channels, 256) > round_up(job.out_channels, 128)) {
        return correlate_with<HopperEngine<T, 128, 128, true, 3, 0, 2>>(job, runtime);
      }
      return correlate_with<HopperEngine<T, 128, 256, true, 4, 1, 1>>(job, runtime);
    }
  } else if (generation == kHopper && !is_narrow &&
             round_up(job.in_channels, 256) == round_up(job.in_channels, 128)) {
    return correlate_with<WarpEngine<T, 256, 128, true, false, 4, 4>>(job, runtime);
  }
  if (is_narrow || generation == kTuring) {
    return correlate_with<WarpEngine<T, 64, 64, true, false, 3>>(job, runtime);
  }
  correlate_with<WarpEngine<T, 128, 128, true, false, 3>>(job, runtime);
}

template <typename T>
void correlate(const WeightGradient& job, CudaRuntime& runtime) {
  const Generation generation = running_generation();
  if constexpr (!std::is_same_v<T, double>) {
    if (has_tensor_cores<T>(generation, job.tf32)) {
      return correlate_on_tensor_cores<T>(job, generation, runtime);
    }
  }
  if constexpr (!std::is_same_v<T, Half>) {
    correlate_with<WarpEngine<T, 64, 64, true, true, 3>>(job, runtime);
  }
}

}  // namespace

LZ_VARIANTS(weight_gradient, correlate, WeightGradient, CudaRuntime)

}  // namespace layerzoo
