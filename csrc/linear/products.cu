// A block takes tiles of the result in turn, and its copies run ahead across their borders: most
// sums are only a few stages long, so the next tile's rows must arrive while this one is written.
#include "common/half_pairs.cuh"
#include "linear/operand.cuh"

namespace layerzoo {
namespace {

// A thread holds a run of eight channels in every 32 columns. They are adjacent where rows allow
// stores of 16 bytes, and else two sets of four, so that adjacent lanes still write adjacent bytes.
constexpr int kRun = 8;

__device__ int lane_step(int width) { return width % 8 == 0 ? 8 : 4; }
__device__ int second_half(int width) { return width % 8 == 0 ? 4 : 16; }

// Of one product, or of two with the same sizes.
template <int kCount>
struct Products {
  Sizing sizing;
  int steps, column_tiles, columns, tiles;
  Factors factors[kCount];
  Operand rows[kCount];
  Piece* weights;  // (kCount, columns, steps, kLinePieces)
  float* bias;     // (columns,), of the first product
};

// Tensor cores give a thread two columns in every eight; shuffled so, they are a run of channels.
__device__ int channel_at(int column, int width) {
  const int i = column % 32 / 8 * 2 + column % 2;
  return column / 32 * 32 + column % 8 / 2 * lane_step(width) + i / 4 * second_half(width) + i % 4;
}

template <typename T, int kCount>
__global__ void pack_parameters(const Products<kCount> job) {
  const int pieces = job.steps * kLinePieces, each = job.columns * pieces;
  const int i = global_thread(), channels = job.sizing.channels, outs = job.sizing.out_channels;
  if (i < job.columns) job.bias[i] = job.factors[0].bias && i < outs ? job.factors[0].bias[i] : 0;
  if (i >= each) return;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const Factors& factors = job.factors[n];
    const int column = factors.transposed ? i % job.columns : i / pieces;
    const int piece = factors.transposed ? i / job.columns : i % pieces,
              out = channel_at(column, outs);
    Pack<T, kRun> values;
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const int in = piece * kRun + j;
      const int at = factors.transposed ? in * outs + out : out * channels + in;
      values[j] = T(in < channels && out < outs ? factors.weight[at] : 0.f);
    }
    store_pack(reinterpret_cast<T*>(job.weights + n * each + column * pieces + piece), values);
  }
}

// Feeds a block's stages: tile by tile, product by product, step by step.
template <typename Engine, int kCount>
struct Feeder {
  const Products<kCount>& job;
  int tile = blockIdx.x, step = 0, filled = 0, used = 0;

  __device__ __forceinline__ Piece* next(int& stage) const {
    Piece* pieces = aligned_shared() + stage * Engine::kStagePieces;
    stage = stage + 1 == Engine::kStages ? 0 : stage + 1;
    return pieces;
  }

  __device__ __forceinline__ void fill() {
    if (tile < job.tiles) {
      constexpr int kLines = Engine::kLinesAtOnce;
      const int line = threadIdx.x / kLinePieces, pieces = job.steps * kLinePieces;
      const bool is_second = kCount > 1 && step >= job.steps;
      const int piece = (step - is_second * job.steps) * kLinePieces + threadIdx.x % kLinePieces;
      const int row = unsigned(tile) / job.column_tiles * Engine::kRows + line;
      const int column = unsigned(tile) % job.column_tiles * Engine::kColumns + line;
      Piece* place = next(filled) + swizzled(line, threadIdx.x % kLinePieces);
      const Operand rows = is_second ? job.rows[kCount - 1] : job.rows[0];
      rows.stage<Engine::kRows / kLines, kLines>(place, row, job.sizing.rows, piece);
      const Piece* weights = job.weights + (is_second * job.columns + column) * pieces + piece;
#pragma unroll
      for (int i = 0; i < Engine::kColumns / kLines; ++i) {
        copy_or_zero(place + Engine::kLeftPieces + i * Engine::kThreads,
                     weights + i * kLines * pieces, true);
      }
      if (++step == kCount * job.steps) step = 0, tile += gridDim.x;
    }
    commit_copies();
  }

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int i = 0; i < Engine::kAhead; ++i) fill();
  }

  // Leaves the next product in the engine's sums.
  __device__ __forceinline__ void multiply(Engine& engine) {
    int left = job.steps;
#pragma unroll 1
    do {
      await_copies<Engine::kAhead - 1>();
      engine.multiply(next(used), [&] { fill(); });
    } while (--left > 0);
    engine.finish();
  }
};

// A thread's share of a tile: kLines rows, and kRuns runs of each.
template <typename Engine>
struct Share {
  using T = typename Engine::T;
  static constexpr int kLines = 2 * Engine::kStrips, kRuns = Engine::kWarpColumns / (4 * kRun);
  int first_row, first_channel, rows, width;

  template <int kCount>
  __device__ Share(const Products<kCount>& job, unsigned tile)
      : first_row(tile / job.column_tiles * Engine::kRows + threadIdx.x % kWarp / 4),
        first_channel(tile % job.column_tiles * Engine::kColumns + Engine::first_column() +
                      threadIdx.x % 4 * lane_step(job.sizing.out_channels)),
        rows(job.sizing.rows),
        width(job.sizing.out_channels) {}

  __device__ int row(int line) const {
    return first_row + Engine::first_row(line / 2) + line % 2 * 8;
  }
  __device__ int channel(int run) const { return first_channel + run * 4 * kRun; }
  __device__ int count(int line, int run) const {
    return row(line) < rows ? width - channel(run) : 0;
  }

  __device__ float scale(const void* scales, int line) const {
    return scales && row(line) < rows ? float(static_cast<const T*>(scales)[row(line)]) : 1;
  }

  static __device__ float sum(const Engine& engine, int line, int run, int i) {
    return engine.sums[line / 2][run * 16 + i / 2 * 4 + line % 2 * 2 + i % 2];
  }

  __device__ __forceinline__ Pack<float, kRun> bias(const float* padded, int run) const {
    const float4 low = __ldg(reinterpret_cast<const float4*>(padded + channel(run)));
    const float4 high =
        __ldg(reinterpret_cast<const float4*>(padded + channel(run) + second_half(width)));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ __forceinline__ Pack<T, kRun> load(const void* array, int line, int run) const {
    const T* source = static_cast<const T*>(array) + int64_t{row(line)} * width + channel(run);
    const int left = count(line, run), second = second_half(width);
    Pack<uint2, 2> halves = {};
    if (left > 0) halves[0] = __ldg(reinterpret_cast<const uint2*>(source));
    if (left > second) halves[1] = __ldg(reinterpret_cast<const uint2*>(source + second));
    return *reinterpret_cast<const Pack<T, kRun>*>(&halves);
  }

  // As plain words: CUDA's pairs of halves have copy constructors, which split a store into four.
  __device__ __forceinline__ void store(void* array, int line, int run,
                                        const Pack<float, kRun>& values) const {
    uint32_t words[kRun / 2];
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    uint16_t* out = static_cast<uint16_t*>(array) + int64_t{row(line)} * width + channel(run);
    const int left = count(line, run);
    if (left <= 0) return;
    if (width % 8 == 0) {
      *reinterpret_cast<uint4*>(out) = {words[0], words[1], words[2], words[3]};
    } else if (width % 4 == 0) {
      *reinterpret_cast<uint2*>(out) = {words[0], words[1]};
      if (left > 16) *reinterpret_cast<uint2*>(out + 16) = {words[2], words[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i / 4 * 16 + i % 4 < left) out[i / 4 * 16 + i % 4] = words[i / 2] >> i % 2 * 16;
      }
    }
  }
};

// The normal distribution by Abramowitz and Stegun 26.2.17, within 1e-7: far below a half type's
// rounding, and the density that it needs is the one in GELU's slope.
struct Normal {
  float density, below;

  __device__ __forceinline__ explicit Normal(float x) {
    float t;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(fmaf(0.2316419f, fabsf(x), 1)));
    asm("ex2.approx.ftz.f32 %0, %1;"
        : "=f"(density)
        : "f"(fmaf(x * x, -0.72134752f, -1.32574806f)));
    float series = fmaf(1.330274429f, t, -1.821255978f);
    series = fmaf(fmaf(fmaf(series, t, 1.781477937f), t, -0.356563782f), t, 0.319381530f);
    const float tail = density * t * series;
    below = x < 0 ? tail : 1 - tail;
  }
};

template <typename Engine>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocksPerCore)
    multiply_tiles(const __grid_constant__ Products<1> job, const Linear ending) {
  if constexpr (Engine::is_built()) {
    using T = typename Engine::T;
    using Own = Share<Engine>;
    Feeder<Engine, 1> feeder{job};
    feeder.start();
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
      Engine engine;
      feeder.multiply(engine);
      const Own own(job, tile);
#pragma unroll
      for (int run = 0; run < Own::kRuns; ++run) {
        const auto bias = own.bias(job.bias, run);
        Pack<T, kRun> residual[Own::kLines];
        float scale[Own::kLines];
#pragma unroll
        for (int line = 0; line < Own::kLines && ending.residual; ++line) {
          residual[line] = own.load(ending.residual, line, run);
          scale[line] = own.scale(ending.scale, line);
        }
#pragma unroll
        for (int line = 0; line < Own::kLines; ++line) {
          Pack<float, kRun> values;
#pragma unroll
          for (int i = 0; i < kRun; ++i) values[i] = Own::sum(engine, line, run, i) + bias[i];
          if (ending.has_gelu) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) values[i] *= Normal(values[i]).below;
          }
          if (ending.residual) {
#pragma unroll
            for (int i = 0; i < kRun; ++i) {
              values[i] = fmaf(values[i], scale[line], float(residual[line][i]));
            }
          }
          own.store(ending.out, line, run, values);
        }
      }
    }
  } else {
    __trap();
  }
}

template <typename Engine>
__global__ void __launch_bounds__(Engine::kThreads, Engine::kBlocksPerCore)
    differentiate_tiles(const __grid_constant__ Products<2> job, const void* scales,
                        void* activated, void* grad_hidden) {
  if constexpr (Engine::is_built()) {
    using Own = Share<Engine>;
    Feeder<Engine, 2> feeder{job};
    feeder.start();
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
      __half2 slopes[Own::kRuns][Own::kLines][kRun / 2];
      const Own own(job, tile);
      float scale[Own::kLines];
#pragma unroll
      for (int line = 0; line < Own::kLines; ++line) scale[line] = own.scale(scales, line);
      Engine hidden;
      feeder.multiply(hidden);
#pragma unroll
      for (int run = 0; run < Own::kRuns; ++run) {
        const auto bias = own.bias(job.bias, run);
#pragma unroll
        for (int line = 0; line < Own::kLines; ++line) {
          Pack<float, kRun> values, slope;
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const float x = Own::sum(hidden, line, run, i) + bias[i];
            const Normal normal(x);
            values[i] = scale[line] * x * normal.below;
            slope[i] = scale[line] * fmaf(x, normal.density, normal.below);
            if (i % 2) slopes[run][line][i / 2] = __floats2half2_rn(slope[i - 1], slope[i]);
          }
          own.store(activated, line, run, values);
        }
      }
      Engine upstream;
      feeder.multiply(upstream);
#pragma unroll
      for (int run = 0; run < Own::kRuns; ++run) {
#pragma unroll
        for (int line = 0; line < Own::kLines; ++line) {
          Pack<float, kRun> values;
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            const __half2 pair = slopes[run][line][i / 2];
            values[i] = Own::sum(upstream, line, run, i) * float(i % 2 ? pair.y : pair.x);
          }
          own.store(grad_hidden, line, run, values);
        }
      }
    }
  } else {
    __trap();
  }
}

template <typename Engine, int kCount, typename... Rest>
void run_products(void (*kernel)(Products<kCount>, Rest...), const Sizing& sizing,
                  const Factors (&factors)[kCount], CudaRuntime& runtime, const Rest&... rest) {
  Products<kCount> job{sizing};
  job.steps = ceil_div(sizing.channels, kDepth<Half>);
  job.column_tiles = ceil_div(sizing.out_channels, Engine::kColumns);
  job.columns = job.column_tiles * Engine::kColumns;
  job.tiles = ceil_div(sizing.rows, Engine::kRows) * job.column_tiles;
  const int each = job.columns * job.steps * kLinePieces;
  job.weights = runtime.scratch<Piece>(kCount * each + job.columns / 4);
  job.bias = reinterpret_cast<float*>(job.weights + kCount * each);
  for (int n = 0; n < kCount; ++n) {
    job.factors[n] = factors[n];
    job.rows[n] = Operand::of(factors[n].rows, sizing, sizing.channels, runtime);
  }
  launch(pack_parameters<typename Engine::T, kCount>, thread_per_item(each, 128), runtime, job);
  const int blocks = std::min(job.tiles, multiprocessors() * Engine::kBlocksPerCore);
  const size_t bytes = Engine::kStages * Engine::kStagePieces * sizeof(Piece);
  launch(kernel, {blocks, Engine::kThreads, bytes}, runtime, job, rest...);
}

}  // namespace

void linear(const Sizing& sizing, const Linear& job, CudaRuntime& runtime) {
  const auto with = [&]<typename Engine>() {
    run_products<Engine, 1>(multiply_tiles<Engine>, sizing, {job.factors}, runtime, job);
  };
  dispatch_halves(sizing.dtype, [&]<typename T>(bool is_hopper) {
    if (!is_hopper) return with.template operator()<WarpEngine<T, 128, 128, false, false>>();
    if (sizing.out_channels <= 64) {
      return with.template operator()<HopperEngine<T, 128, 64, false, 3, 0, 3>>();
    }
    with.template operator()<HopperEngine<T, 128, 128, false, 3, 0, 2>>();
  });
}

void differentiate(const Sizing& sizing, const GeluGradient& job, CudaRuntime& runtime) {
  const auto with = [&]<typename Engine>() {
    run_products<Engine, 2>(differentiate_tiles<Engine>, sizing, {job.hidden, job.upstream},
                            runtime, job.scale, job.activated, job.grad_hidden);
  };
  dispatch_halves(sizing.dtype, [&]<typename T>(bool is_hopper) {
    if (!is_hopper) return with.template operator()<WarpEngine<T, 128, 64, false, false>>();
    with.template operator()<HopperEngine<T, 128, 128, false, 3, 0, 2>>();
  });
}

}  // namespace layerzoo
