// A block owns a tile of the result, and sums over only those slots that one of its rows fills. The
// pieces of those slots' channels form one sequence, so a stage is full for any number of channels.
// Where tiles are too few to fill the card, several blocks share the slots of each. Nothing is
// summed with atomics, so results repeat.
#include "convolve_neighbors/convolve_neighbors.h"
#include "tile_product/hopper_engine.cuh"
#include "tile_product/warp_engine.cuh"

namespace layerzoo {
namespace {

// Slots whose entries a block holds at once. Being odd, it spreads the rows over the banks.
constexpr int kGroupSlots = 27;
// A thread's sums for a row come in runs of eight channels, one in every 32 columns.
constexpr int kRun = 8;

struct Tiling {
  int rows, slots, sources, out_channels;
  int columns;  // out_channels, rounded up to whole tiles
  const int *index, *links, *order;
  PieceRows features;
  Piece* weights;     // (K, columns, pieces)
  void* scale_shift;  // (2, columns), or null
  const void* residual;
  double negative_slope;
  bool has_whole_runs;
  void* out;
  int splits;       // the blocks of each tile
  int split_tiles;  // the number of tiles, or 0 if each has one block
  float* partials;  // (split_tiles, splits, a tile's sums)
  int* arrivals;    // (split_tiles,)
};

// Tensor cores give a thread two columns in every eight. With the weights' columns shuffled so,
// these are eight adjacent channels, which it stores at once.
__device__ int channel_of(int column) {
  return (column & ~30) | (column & 6) << 2 | (column & 24) >> 2;
}

// A thread makes one piece. Adjacent threads read along whichever axis is dense.
template <typename T, typename W = Wide<T>>
__global__ void pack_weights(const Convolution job, const Tiling tiling) {
  const int64_t i = global_thread();
  const int pieces = tiling.features.pieces, columns = tiling.columns;
  if (W* folded = static_cast<W*>(tiling.scale_shift); folded && i < columns) {
    job.epilogue.fold(min(i, job.out_channels - 1), folded[i], folded[columns + i]);
  }
  if (i < tiling.split_tiles) tiling.arrivals[i] = 0;
  const int64_t per_slot = int64_t{columns} * pieces;
  if (i >= job.slots * per_slot) return;
  const int64_t slot = i / per_slot, place = i - slot * per_slot;
  const bool along_channels = job.weight_strides[1] == 1;
  const int64_t slow = place / (along_channels ? pieces : columns);
  const int fast = place - slow * (along_channels ? pieces : columns);
  const int column = along_channels ? slow : fast, piece = along_channels ? fast : slow;
  const int first = piece * kPackWidth<T>, channel = channel_of(column);
  Pack<T, kPackWidth<T>> values;
  // With the dtype a constant, the loads don't wait for one another.
#pragma unroll
  for (int type = 0; type <= static_cast<int>(DType::kFloat64); ++type) {
    if (static_cast<DType>(type) != job.weight.dtype) continue;
    const Parameter weight = {job.weight.data, static_cast<DType>(type)};
    __builtin_assume(weight.data);
    W found[kPackWidth<T>];
#pragma unroll
    for (int j = 0; j < kPackWidth<T>; ++j) {
      found[j] = weight.at<W>(job.weight_place(slot, min(int64_t{first + j}, job.in_channels - 1),
                                               min(int64_t{channel}, job.out_channels - 1)));
    }
#pragma unroll
    for (int j = 0; j < kPackWidth<T>; ++j)
      values[j] = T(first + j < job.in_channels ? found[j] : 0);
  }
  store_pack(reinterpret_cast<T*>(tiling.weights + (slot * columns + column) * pieces + piece),
             values);
}

// `entries` is (kRows, kGroupSlots), and `filled` has a bit for each slot that some row fills.
template <typename Engine>
__device__ __forceinline__ void sum_slots(Engine& engine, const Tiling& tiling, Piece* stages,
                                          const int* entries, unsigned filled, int first_slot,
                                          int first_column) {
  const int pieces = tiling.features.pieces, line = threadIdx.x / kLinePieces;
  const int steps = (__popc(filled) * pieces + kLinePieces - 1) / kLinePieces;
  const int place = swizzled(line, threadIdx.x % kLinePieces);
  int piece = threadIdx.x % kLinePieces;
  run_pipeline(engine, stages, steps, [&](int, Piece* stage) {
    for (; piece >= pieces; piece -= pieces) filled &= filled - 1;
    const int slot = max(__ffs(filled) - 1, 0);
    int sources[Engine::kRows / Engine::kLinesAtOnce];
#pragma unroll
    for (int i = 0; i < Engine::kRows / Engine::kLinesAtOnce; ++i) {
      sources[i] = entries[(line + i * Engine::kLinesAtOnce) * kGroupSlots + slot];
    }
#pragma unroll
    for (int i = 0; i < Engine::kRows / Engine::kLinesAtOnce; ++i) {
      copy_or_zero(stage + place + i * Engine::kThreads,
                   tiling.features.data + int64_t{max(sources[i], 0)} * pieces + piece,
                   filled && sources[i] >= 0);
    }
    const int64_t column = int64_t{first_slot + slot} * tiling.columns + first_column + line;
    const Piece* weights = tiling.weights + column * pieces + piece;
#pragma unroll
    for (int i = 0; i < Engine::kColumns / Engine::kLinesAtOnce; ++i) {
      copy_or_zero(stage + Engine::kLeftPieces + place + i * Engine::kThreads,
                   weights + i * Engine::kLinesAtOnce * pieces, filled);
    }
    piece += kLinePieces;
  });
}

template <typename T, typename W>
__device__ __forceinline__ void write_run(const Tiling& tiling, int64_t row, int channel,
                                          Pack<W, kRun> run) {
  const int64_t at = row * tiling.out_channels + channel;
  const int count = tiling.out_channels - channel;
  Pack<T, kRun> values;
  if (const W* folded = static_cast<const W*>(tiling.scale_shift)) {
    const Pack<W, kRun> scale = load_pack<kRun>(folded + channel);
    const Pack<W, kRun> shift = load_pack<kRun>(folded + tiling.columns + channel);
    const T* residual = static_cast<const T*>(tiling.residual);
    const W slope = tiling.negative_slope;
    if (residual && tiling.has_whole_runs) {
      values = load_pack<kRun>(residual + at);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = residual && i < count ? residual[at + i] : T(0.f);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run[i] = leaky_relu(run[i] * scale[i] + shift[i] + W(values[i]), slope);
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = T(run[i]);
  T* out = static_cast<T*>(tiling.out) + at;
  if (tiling.has_whole_runs) return store_pack(out, values);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) out[i] = values[i];
  }
}

template <typename Engine>
__device__ __forceinline__ void write_tile(const Engine& engine, const Tiling& tiling,
                                           const int* rows, int first_column) {
  using T = typename Engine::T;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int r = 0; r < 2 * Engine::kStrips; ++r) {
    const int row = rows[Engine::first_row(r / 2) + r % 2 * 8 + lane / 4];
#pragma unroll
    for (int c = 0; c < Engine::kWarpColumns; c += 4 * kRun) {
      const int channel = first_column + Engine::first_column() + c + lane % 4 * kRun;
      Pack<Wide<T>, kRun> run;
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        run[i] = engine.sums[r / 2][c / 2 + i / 2 * 4 + r % 2 * 2 + i % 2];
      if (row >= 0 && channel < tiling.out_channels) write_run<T>(tiling, row, channel, run);
    }
  }
}

// True in the last of a tile's blocks to arrive, which then has all their sums, added in order.
template <typename Engine>
__device__ __forceinline__ bool join_parts(Engine& engine, const Tiling& tiling, int tile, int part,
                                           int parts) {
  constexpr int kPerStrip = Engine::kWarpColumns / 2, kSums = Engine::kStrips * kPerStrip;
  constexpr int kTileSums = kSums * Engine::kThreads;
  const auto sum = [&](int i) -> float& { return engine.sums[i / kPerStrip][i % kPerStrip]; };
  float* partials = tiling.partials + tile * tiling.splits * kTileSums + 4 * threadIdx.x;
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    store_pack<4>(partials + part * kTileSums + i * Engine::kThreads,
                  {sum(i), sum(i + 1), sum(i + 2), sum(i + 3)});
  }
  __threadfence();
  __syncthreads();
  const bool is_last = threadIdx.x == 0 && atomicAdd(tiling.arrivals + tile, 1) == parts - 1;
  if (!__syncthreads_or(is_last)) return false;
  __threadfence();
#pragma unroll 1
  for (int other = 0; other < parts; ++other, partials += kTileSums) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const Pack<float, 4> terms = load_pack<4>(partials + i * Engine::kThreads);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum(i + j) = (other > 0 ? sum(i + j) : 0) + terms[j];
    }
  }
  return true;
}

template <typename Engine, bool kSplits>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocksPerCore)
    convolve_tiles(const Tiling tiling) {
  if constexpr (Engine::is_built()) {
    constexpr int kWarps = Engine::kThreads / kWarp, kWarpRows = Engine::kRows / kWarps;
    Piece* stages = aligned_shared();
    int* entries = reinterpret_cast<int*>(stages + Engine::kStages * Engine::kStagePieces);
    int* rows = entries + Engine::kRows * kGroupSlots;
    int* filled_by_warp = rows + Engine::kRows;

    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int column_tiles = tiling.columns / Engine::kColumns;
    const unsigned splits = kSplits ? tiling.splits : 1, tile = blockIdx.x / splits;
    const int part = blockIdx.x % splits, first_column = tile % column_tiles * Engine::kColumns;
    const unsigned position = tile / column_tiles * Engine::kRows + warp * kWarpRows + lane;
    int own_row = -1;
    if (lane < kWarpRows) {
      if (position < tiling.rows) own_row = tiling.order ? tiling.order[position] : position;
      rows[warp * kWarpRows + lane] = own_row;
    }
    const bool has_chains =
        tiling.links && tiling.links[int64_t{tiling.sources} * tiling.slots] >= 0;

    // A lane has one slot of its warp's rows. Chains take a pass for each link.
    Engine engine;
    int* own_entries = entries + warp * kWarpRows * kGroupSlots + lane;
    bool follows_links = false;
    int first_slot = 0, parts = 1;
    do {
      const bool has_slot = lane < kGroupSlots && first_slot + lane < tiling.slots;
      const int* table = (follows_links ? tiling.links : tiling.index) + first_slot + lane;
      int found[kWarpRows], highest = -1;
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        int row = __shfl_sync(kAllLanes, own_row, i);
        if (follows_links && has_slot) row = own_entries[i * kGroupSlots];
        found[i] = has_slot && row >= 0 ? __ldg(table + int64_t{row} * tiling.slots) : -1;
      }
#pragma unroll
      for (int i = 0; i < kWarpRows; ++i) {
        if (lane < kGroupSlots) own_entries[i * kGroupSlots] = found[i];
        highest = max(highest, found[i]);
      }
      if (highest >= tiling.sources) __trap();  // an assert's call would serialise the wgmmas
      unsigned filled = __ballot_sync(kAllLanes, highest >= 0);
      if (lane == 0) filled_by_warp[warp] = filled;
      __syncthreads();
#pragma unroll
      for (int other = 0; other < kWarps; ++other) filled |= filled_by_warp[other];
      if constexpr (kSplits) {  // A tile with few filled slots leaves some of its blocks idle.
        parts = (max(__popc(filled), 1) * splits - 1) / tiling.slots + 1;
        if (part >= parts) return;
        filled &= __ballot_sync(kAllLanes, __popc(filled & ((1u << lane) - 1)) % parts == part);
      }
      if (tiling.features.pieces > 0) {
        sum_slots(engine, tiling, stages, entries, filled, first_slot, first_column);
      }
      follows_links = has_chains && filled;
      first_slot += follows_links ? 0 : kGroupSlots;
      if (first_slot < tiling.slots) __syncthreads();
    } while (first_slot < tiling.slots);
    if constexpr (kSplits) {
      if (parts > 1 && !join_parts(engine, tiling, tile, part, parts)) return;
    }
    write_tile(engine, tiling, rows, first_column);
  } else {
    __trap();
  }
}

template <typename Engine, bool kSplits = false>
void convolve_with(const Convolution& job, CudaRuntime& runtime, int splits = 1) {
  using T = typename Engine::T;
  const Epilogue& epilogue = job.epilogue;
  const PieceRows features =
      PieceRows::of(job.features, job.dtype, job.sources, job.in_channels, runtime);
  const int64_t columns = round_up(job.out_channels, Engine::kColumns);
  const int64_t weight_pieces = job.slots * columns * features.pieces;
  const int64_t tiles = ceil_div(job.rows, Engine::kRows) * (columns / Engine::kColumns);
  const int64_t split_tiles = kSplits ? tiles : 0;
  const int64_t sums = split_tiles * splits * Engine::kRows * Engine::kColumns;
  // A scale and a shift take at most a piece.
  Piece* weights =
      runtime.scratch<Piece>(weight_pieces + columns + ceil_div(sums + split_tiles, 4));
  float* partials = reinterpret_cast<float*>(weights + weight_pieces + columns);
  const bool is_plain = !epilogue.bias.data && !epilogue.variance.data && !epilogue.residual;
  const Tiling tiling = {
      .rows = static_cast<int>(job.rows),
      .slots = static_cast<int>(job.slots),
      .sources = static_cast<int>(job.sources),
      .out_channels = static_cast<int>(job.out_channels),
      .columns = static_cast<int>(columns),
      .index = job.index,
      .links = job.links,
      .order = job.order,
      .features = features,
      .weights = weights,
      .scale_shift = is_plain ? nullptr : weights + weight_pieces,
      .residual = epilogue.residual,
      .negative_slope = epilogue.negative_slope,
      .has_whole_runs = job.out_channels % kRun == 0 && is_aligned(epilogue.residual, 16),
      .out = job.out,
      .splits = splits,
      .split_tiles = static_cast<int>(split_tiles),
      .partials = partials,
      .arrivals = reinterpret_cast<int*>(partials + sums)};
  launch(pack_weights<T>, thread_per_item(std::max({weight_pieces, columns, split_tiles}), 128),
         runtime, job, tiling);
  const size_t bytes = Engine::kStages * Engine::kStagePieces * sizeof(Piece) +
                       (Engine::kRows * (kGroupSlots + 1) + Engine::kThreads / kWarp) * sizeof(int);
  launch(convolve_tiles<Engine, kSplits>, {tiles * splits, Engine::kThreads, bytes}, runtime,
         tiling);
}

// Just enough blocks to fill the card, if each still has a long sum: more cost more to join than
// they save. Only what takes one pass over the table can be split.
template <typename Engine>
void convolve_in_splits(const Convolution& job, CudaRuntime& runtime) {
  constexpr int64_t kLeastSteps = 16, kMostSplits = 6;
  const int64_t tiles =
      ceil_div(job.rows, Engine::kRows) * ceil_div(job.out_channels, Engine::kColumns);
  const int64_t steps = job.slots * job.in_channels / kDepth<typename Engine::T>;
  const int64_t wanted = ceil_div(multiprocessors() * Engine::kBlocksPerCore, tiles);
  const int splits = std::min({wanted, steps / kLeastSteps, job.slots, kMostSplits});
  if (splits < 2 || job.links || job.slots > kGroupSlots)
    return convolve_with<Engine>(job, runtime);
  convolve_with<Engine, true>(job, runtime, splits);
}

// The fastest of those tried on an H200, for 380,000 rows with 3 and with 12 of 27 slots filled.
template <typename T>
void convolve_on_hopper(const Convolution& job, CudaRuntime& runtime) {
  const int64_t channels = job.out_channels;
  if (channels <= 32) return convolve_with<HopperEngine<T, 128, 32, false, 3, 0, 3>>(job, runtime);
  if (channels <= 64)
    return convolve_with<HopperEngine<T, 256, 64, false, 2, 0, 2, 2>>(job, runtime);
  if (round_up(channels, 96) < round_up(channels, 128)) {
    return convolve_with<HopperEngine<T, 128, 96, false, 3, 0, 2>>(job, runtime);
  }
  // The widest tiles pay only where they waste no columns and leave no multiprocessor idle.
  if (round_up(channels, 256) > round_up(channels, 128) ||
      ceil_div(job.rows, 128) * ceil_div(channels, 256) < multiprocessors()) {
    return convolve_in_splits<HopperEngine<T, 128, 128, false, 3, 0, 2>>(job, runtime);
  }
  convolve_with<HopperEngine<T, 128, 256, false, 4, 1, 1>>(job, runtime);
}

template <typename T, bool kExact>
void convolve_by_warps(const Convolution& job, Generation generation, CudaRuntime& runtime) {
  if (job.out_channels <= 32) {
    return convolve_with<WarpEngine<T, 128, 32, false, kExact>>(job, runtime);
  }
  if constexpr (!kExact) {
    if (job.out_channels > 64 && generation != kTuring) {  // whose shared memory is too small
      return convolve_with<WarpEngine<T, 128, 128, false, false>>(job, runtime);
    }
  }
  convolve_with<WarpEngine<T, 128, 64, false, kExact>>(job, runtime);
}

template <typename T>
void convolve(const Convolution& job, CudaRuntime& runtime) {
  const Generation generation = running_generation();
  if constexpr (!std::is_same_v<T, double>) {
    if (has_tensor_cores<T>(generation, job.tf32)) {
      return generation == kHopper ? convolve_on_hopper<T>(job, runtime)
                                   : convolve_by_warps<T, false>(job, generation, runtime);
    }
  }
  if constexpr (!std::is_same_v<T, Half>) convolve_by_warps<T, true>(job, generation, runtime);
}

}  // namespace

LZ_VARIANTS(convolve_neighbors, convolve, Convolution, CudaRuntime)

}  // namespace layerzoo
