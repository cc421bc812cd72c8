// A block sums one tile of the weight's gradient over its share of the rows, and the bias's while
// the tensor cores work. A second kernel adds up the shares in a fixed order.
#include "linear/operand.cuh"

namespace layerzoo {
namespace {

constexpr int kStageRows = kDepth<Half>;

struct Splitting {
  Sizing sizing;
  Operand rows, grads;
  const void* scale;
  int column_tiles, tiles, splits;
  int width, size;  // of a partial sum: N lines of `width`, then the bias's
  float* partials;
};

// A thread's piece of the rows of a stage, kExtent channels wide.
template <int kExtent, int kThreads>
struct Column {
  static constexpr int kPieces = kExtent / 8, kApart = kThreads / kPieces;
  static constexpr int kCount = kStageRows / kApart;
  static_assert(kApart % kLinePieces == 0);  // so that the swizzle is the same in all its rows

  static __device__ int piece() { return threadIdx.x % kPieces; }
  static __device__ int line() { return threadIdx.x / kPieces; }
  static __device__ int place() {
    constexpr int kPanelPieces = kStageRows * kLinePieces;
    return piece() / kLinePieces * kPanelPieces + swizzled(line(), piece() % kLinePieces);
  }

  // Channels past the last are left as they are: they reach only sums that nobody reads.
  static __device__ __forceinline__ void stage(const Operand& from, Piece* operand, int first_row,
                                               int rows, int first_channel) {
    const int own = first_channel / 8 + piece();
    if (2 * own >= from.halves) return;
    from.stage<kCount, kApart>(operand + place(), first_row + line(), rows, own);
  }
};

template <typename Engine>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocksPerCore)
    correlate_rows(const Splitting job) {
  if constexpr (Engine::is_built()) {
    using T = typename Engine::T;
    using Left = Column<Engine::kRows, Engine::kThreads>;
    using Right = Column<Engine::kColumns, Engine::kThreads>;
    const int split = blockIdx.x / job.tiles, tile = blockIdx.x % job.tiles;
    const int first_out = tile / job.column_tiles * Engine::kRows;
    const int first_in = tile % job.column_tiles * Engine::kColumns;
    const int rows = job.sizing.rows, outs = job.sizing.out_channels;
    const int stride = job.splits * kStageRows;
    const int steps = (rows - split * kStageRows + stride - 1) / stride;
    Piece* stages = aligned_shared();
    const auto stage_of = [&](unsigned step) {
      return stages + step % Engine::kStages * Engine::kStagePieces;
    };
    const auto fill = [&](int step) {
      if (step < steps) {
        const int first = split * kStageRows + step * stride;
        Left::stage(job.grads, stage_of(step), first, rows, first_out);
        Right::stage(job.rows, stage_of(step) + Engine::kLeftPieces, first, rows, first_in);
      }
      commit_copies();
    };

    T scales[Left::kCount];  // fetched a step early
    const auto fetch_scales = [&](int step) {
#pragma unroll
      for (int i = 0; i < Left::kCount; ++i) {
        const int row = split * kStageRows + step * stride + Left::line() + i * Left::kApart;
        scales[i] = job.scale && row < rows ? static_cast<const T*>(job.scale)[row] : T(1.f);
      }
    };

    Engine engine;
    Pack<float, 8> totals = {};
#pragma unroll 1
    for (int step = 0; step < Engine::kAhead; ++step) fill(step);
    int step = 0;
    fetch_scales(0);
#pragma unroll 1
    do {
      await_copies<Engine::kAhead - 1>();
      engine.multiply(stage_of(step), [&] {
        fill(step + Engine::kAhead);
        if (first_in > 0) return;
        const Piece* own = stage_of(step) + Left::place();
#pragma unroll
        for (int i = 0; i < 8 * Left::kCount; i += 8) {
          const auto grads = load_pack<8>(reinterpret_cast<const T*>(own + i * Left::kApart));
#pragma unroll
          for (int j = 0; j < 8; ++j) totals[j] += float(scales[i / 8]) * float(grads[j]);
        }
        if (job.scale) fetch_scales(step + 1);
      });
    } while (++step < steps);
    engine.finish();

    float* partial = job.partials + int64_t{split} * job.size;
    store_sums(engine, partial, outs, job.width, first_out, first_in);
    if (first_in > 0) return;
    float* by_line = reinterpret_cast<float*>(stages);  // (kApart, kRows)
    __syncthreads();
    store_pack(by_line + 8 * threadIdx.x, totals);
    __syncthreads();
    if (threadIdx.x >= Engine::kRows || first_out + threadIdx.x >= outs) return;
    float total = 0;
    for (int line = 0; line < Left::kApart; ++line) {
      total += by_line[line * Engine::kRows + threadIdx.x];
    }
    partial[outs * job.width + first_out + threadIdx.x] = total;
  } else {
    __trap();
  }
}

constexpr int kAdders = 8;  // warps that share the splits of 32 sums

__global__ void add_splits(const Splitting job, float* weight, float* bias) {
  __shared__ float by_warp[kAdders][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, i = blockIdx.x * kWarp + lane;
  const int weights = job.sizing.out_channels * job.width;
  const bool exists = i < weights + job.sizing.out_channels;
  float total = 0;
#pragma unroll 4
  for (int split = exists ? warp : job.splits; split < job.splits; split += kAdders) {
    total += job.partials[int64_t{split} * job.size + i];
  }
  by_warp[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || !exists) return;
  for (int other = 1; other < kAdders; ++other) total += by_warp[other][lane];
  if (i >= weights) {
    bias[i - weights] = total;
  } else if (i % job.width < job.sizing.channels) {
    weight[i / job.width * job.sizing.channels + i % job.width] = total;
  }
}

template <typename Engine>
void correlate_with(const Sizing& sizing, const ParameterGradient& result, CudaRuntime& runtime) {
  Splitting job{sizing, Operand::of(result.rows, sizing, sizing.channels, runtime),
                Operand::of(result.grads, sizing, sizing.out_channels, runtime), result.scale};
  job.column_tiles = ceil_div(sizing.channels, Engine::kColumns);
  job.tiles = ceil_div(sizing.out_channels, Engine::kRows) * job.column_tiles;
  // One wave of blocks, if that leaves each several stages.
  const int wave = std::max(multiprocessors() * Engine::kBlocksPerCore / job.tiles, 1);
  job.splits = std::min<int>(wave, ceil_div(sizing.rows, 8 * kStageRows));
  job.width = round_up(sizing.channels, 2);
  job.size = round_up(sizing.out_channels * (job.width + 1), kWarp);
  job.partials = runtime.scratch<float>(int64_t{job.splits} * job.size);
  const size_t bytes = Engine::kStages * Engine::kStagePieces * sizeof(Piece);
  launch(correlate_rows<Engine>, {job.splits * job.tiles, Engine::kThreads, bytes}, runtime, job);
  launch(add_splits, {job.size / kWarp, kAdders * kWarp}, runtime, job, result.weight, result.bias);
}

}  // namespace

void differentiate(const Sizing& sizing, const ParameterGradient& job, CudaRuntime& runtime) {
  dispatch_halves(sizing.dtype, [&]<typename T>(bool is_hopper) {
    if (!is_hopper) {
      return correlate_with<WarpEngine<T, 128, 128, true, false>>(sizing, job, runtime);
    }
    if (sizing.channels <= 64) {
      return correlate_with<HopperEngine<T, 128, 64, true, 4, 0, 2>>(sizing, job, runtime);
    }
    correlate_with<HopperEngine<T, 128, 128, true, 3, 0, 2>>(sizing, job, runtime);
  });
}

}  // namespace layerzoo
