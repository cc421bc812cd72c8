// A block keeps the weight in shared memory and its gradient in registers, and strides over tiles
// of rows. For each it makes y and turns that into its gradient, then multiplies it both ways,
// while the next tile is on its way.
#include <cuda_pipeline_primitives.h>

#include "common/generation.cuh"
#include "eager_layers/kernels.h"
#include "eager_layers/unit_gradient.h"
#include "fused_layers/norm_in_place.cuh"
#include "fused_layers/tensor_cores.cuh"
#include "norm_steps/sweep.cuh"

namespace layerzoo::eager_layers {
namespace {

using namespace batch_norm;

constexpr int kThreads = 256, kTileRows = 128;  // the warps stand in 4 rows of 2

// On a multiprocessor, as the registers allow.
LZ_INLINE constexpr int resident_blocks(int in) { return in == 32 ? 3 : in == 64 ? 2 : 1; }

// The narrowest kernels have no registers for it.
LZ_INLINE constexpr bool takes_norm(int in) { return in > 32; }

// Shared memory, in 16-bit values from its start. What arrives for a tile has two stages: x, and
// either the upstream gradient, which that of y then replaces, or the three arrays of the max.
struct Layout {
  int groups, before, weight, x, x_size, of_y, of_y_size, pooled, pooled_size, end;

  LZ_INLINE Layout(int in, int out, int group_size) {
    const bool is_pooled = group_size > 1;
    groups = kTileRows / group_size;
    x_size = kTileRows * (in + 8), of_y_size = kTileRows * (out + 8);
    pooled_size = is_pooled ? groups * out : 0;
    before = out * sizeof(Gradient<float, 1>) / 2;
    weight = before + in * 3 * sizeof(float) / 2;
    x = weight + out * (in + 8);
    of_y = x + 2 * x_size;
    pooled = of_y + (is_pooled ? 1 : 2) * of_y_size;
    end = pooled + 2 * 3 * pooled_size;
  }
};

// Starts copying `count` rows from row `first` on. Those from `end` on are zeros.
template <int kColumns, typename T>
__device__ void request_rows(T* to, int stride, const void* from, int64_t first, int count,
                             int64_t end) {
  constexpr int kVectors = kColumns / 8;
  const uint4* source = static_cast<const uint4*>(from) + first * kVectors;
  const int present = end - first < count ? end - first : count;
  for (int vector = threadIdx.x; vector < count * kVectors; vector += kThreads) {
    const int row = vector / kVectors;
    uint4* place = reinterpret_cast<uint4*>(to + row * stride) + vector % kVectors;
    if (row < present) {
      __pipeline_memcpy_async(place, source + vector, sizeof(uint4));
    } else {
      *place = {};
    }
  }
}

template <typename T>
__device__ __forceinline__ Stored<T, 2> rounded(const Lanes<float, 2>& pair) {
  Stored<T, 2> stored;
  stored.assign(pair);
  return stored;
}

// Under a max this is only the share of the moments, which reaches every row.
template <bool kIsPooled, typename T, int kM, int kN, typename Matrix>
__device__ __forceinline__ void write_gradient_of_y(const WarpProduct<T, kM, kN>& y,
                                                    const Gradient<float, 1>* norms, Matrix of_y) {
  LZ_EACH(j, kN / 8) {
    const Gradient<float, 1> norm[2] = {norms[y.column(j)], norms[y.column(j) + 1]};
    LZ_EACH(i, kM / 8) {
      auto* place = reinterpret_cast<Stored<T, 2>*>(of_y.at(y.row(i), y.column(j)));
      Lanes<float, 2> pair = y.pair(i, j);
      if constexpr (kIsPooled) {
        LZ_EACH(e, 2) pair[e] = norm[e].per_y[0] * pair[e] + norm[e].constant[0];
      } else {
        const Stored<T, 2> grad = *place, seen = rounded<T>(pair);  // as the forward pass saw it
        LZ_EACH(e, 2) pair[e] = norm[e].of_y(0, grad[e], seen[e]);
      }
      *place = rounded<T>(pair);
    }
  }
}

// Calls visit(round, vector, its place) for the vectors of a tile that request_rows gives this
// thread, which all have the same columns.
template <typename T, int kColumns, typename Visit>
__device__ __forceinline__ void for_own_vectors(SharedMatrix<T, kColumns> tile, int64_t rows,
                                                const Visit& visit) {
  constexpr int kVectors = kColumns / 8;
  LZ_EACH(round, kTileRows * kVectors / kThreads) {
    const int vector = round * kThreads + threadIdx.x, row = vector / kVectors;
    if (row >= rows) break;
    visit(round, vector, *reinterpret_cast<uint4*>(tile.at(row, vector % kVectors * 8)));
  }
}

// Results pass through `staged`, so that each store fills whole lines.
template <typename T, int kM, int kN, int kColumns>
__device__ __forceinline__ void stage_rows(const WarpProduct<T, kM, kN>& product,
                                           SharedMatrix<T, kColumns> staged) {
  LZ_EACH(i, kM / 8) {
    LZ_EACH(j, kN / 8) {
      T* place = staged.at(product.row(i), product.column(j));
      *reinterpret_cast<Stored<T, 2>*>(place) = rounded<T>(product.pair(i, j));
    }
  }
}

// Adds up what the threads have summed for their columns, into (2, kColumns).
template <int kColumns>
__device__ void add_over_threads(Sums<float, 8, 2>& sums, float* staged, float* to) {
  __syncthreads();
  LZ_EACH(row, 2) { LZ_EACH(i, 8) staged[(row * kThreads + threadIdx.x) * 8 + i] = sums[row][i]; }
  __syncthreads();
  if (threadIdx.x >= 2 * kColumns) return;
  const float* column = staged + threadIdx.x / kColumns * kThreads * 8 + threadIdx.x % kColumns;
  float sum = 0;
  for (int at = 0; at < kThreads * 8; at += kColumns) sum += column[at];
  to[threadIdx.x] = sum;
}

// `partial` is (blocks, kOut, kIn), and `partial_sums` (blocks, 2, kIn).
template <typename T, int kIn, int kOut>
__global__ void __launch_bounds__(kThreads, resident_blocks(kIn))
    differentiate_unit(const __grid_constant__ UnitGradient in, float* partial,
                       float* partial_sums) {
#if __CUDA_ARCH__ >= 800
  using OfInputs = SharedMatrix<T, kIn>;
  using OfOutputs = SharedMatrix<T, kOut>;
  constexpr int kYColumns = kOut == 32 ? 16 : kIn == 128 ? 64 : 32;  // as the registers allow
  constexpr int kWeightRows = kOut == 32 ? 16 : kOut / 4;
  const int size = in.group_size, warp_row = threadIdx.x / kWarp / 2;
  const int warp_column = threadIdx.x / kWarp % 2;
  const bool is_pooled = size > 1;
  const Layout layout(kIn, kOut, size);
  T* const shared = dynamic_shared<T>();
  auto* const norms = dynamic_shared<Gradient<float, 1>>();
  const OfInputs weight = {shared + layout.weight};
  const auto x_in = [&](int stage) { return OfInputs{shared + layout.x + stage * layout.x_size}; };
  const auto of_y_in = [&](int stage) {
    return OfOutputs{shared + layout.of_y + (is_pooled ? 0 : stage * layout.of_y_size)};
  };
  const auto pooled_in = [&](int stage, int array) {
    return shared + layout.pooled + (3 * stage + array) * layout.pooled_size;
  };
  const int64_t groups = in.rows / size;
  const auto request = [&](int64_t tile, int stage) {
    const int64_t first = tile * kTileRows;
    if (first >= in.rows) return;
    request_rows<kIn>(x_in(stage).values, OfInputs::kStride, in.x, first, kTileRows, in.rows);
    if (is_pooled) {
      const void* arrays[] = {in.grad, in.best, in.slot};
      LZ_EACH(array, 3) {
        request_rows<kOut>(pooled_in(stage, array), kOut, arrays[array], tile * layout.groups,
                           layout.groups, groups);
      }
    } else {
      request_rows<kOut>(of_y_in(stage).values, OfOutputs::kStride, in.grad, first, kTileRows,
                         in.rows);
    }
    __pipeline_commit();
  };

  request_rows<kIn>(weight.values, OfInputs::kStride, in.weight, 0, kOut, kOut);
  request(blockIdx.x, 0);
  if (threadIdx.x < kOut) norms[threadIdx.x] = {in.norm, in.batch_sums, threadIdx.x};
  auto& before = *reinterpret_cast<SharedNorm<kIn>*>(shared + layout.before);
  const auto own_norm = [&] { return before.from(in.before, threadIdx.x % (kIn / 8) * 8); };
  const bool has_norm = takes_norm(kIn) && in.before.mean;
  if (has_norm) before.read(in.before);
  Sums<float, 8, 2> of_before;
  WarpProduct<T, kWeightRows, kIn / 2> of_weight = {warp_row * kWeightRows, warp_column * kIn / 2};

  int stage = 0;
  for (int64_t tile = blockIdx.x; tile * kTileRows < in.rows; tile += gridDim.x, stage ^= 1) {
    const OfInputs x = x_in(stage);
    const int64_t rows = in.rows - tile * kTileRows, first_vector = tile * kTileRows * kIn / 8;
    __pipeline_wait_prior(0);
    if (has_norm) {
      const Affine<float, 8> norm = own_norm();
      for_own_vectors(x, rows, [&](int, int, uint4& place) { place = activated<T>(place, norm); });
    }
    __syncthreads();  // this tile has arrived, and all are done with the one before
    request(tile + gridDim.x, stage ^ 1);
    const OfOutputs of_y = of_y_in(stage);

    LZ_KEEP_LOOP
    for (int column = warp_column * kYColumns; column < kOut; column += 2 * kYColumns) {
      WarpProduct<T, 32, kYColumns> y = {warp_row * 32, column};
      y.template add<kIn, false, false>(x, weight);
      if (is_pooled) {
        write_gradient_of_y<true>(y, norms, of_y);
      } else {
        write_gradient_of_y<false>(y, norms, of_y);
      }
    }
    __syncthreads();
    if (is_pooled) {
      const int channel = threadIdx.x % kOut;
      const Gradient<float, 1> norm = norms[channel];
      for (int at = threadIdx.x; at < layout.pooled_size; at += kThreads) {
        const float grad = pooled_in(stage, 0)[at], best = pooled_in(stage, 1)[at];
        const int slot = reinterpret_cast<const int16_t*>(pooled_in(stage, 2))[at];
        T* winner = of_y.at(at / kOut * size + slot, channel);
        *winner = T(static_cast<float>(*winner) + norm.scale[0] * grad * norm.gate(0, best));
      }
      __syncthreads();
    }

    if (of_weight.m < kOut) of_weight.template add<kTileRows, true, true>(of_y, x);
    WarpProduct<T, 32, kIn / 2> of_x = {warp_row * 32, warp_column * kIn / 2};
    of_x.template add<kOut, false, true>(of_y, weight);
    __syncthreads();
    stage_rows(of_x, x);
    uint4 given[kTileRows * kIn / 8 / kThreads] = {};  // again, from the cache
    if (has_norm) {
      for_own_vectors(x, rows, [&](int round, int vector, uint4&) {
        given[round] = __ldg(static_cast<const uint4*>(in.x) + first_vector + vector);
      });
    }
    __syncthreads();
    for_own_vectors(x, rows, [&](int, int vector, uint4& place) {
      store_word(static_cast<uint4*>(in.of_x) + first_vector + vector, place);
    });
    if (has_norm) {
      const Affine<float, 8> norm = own_norm();
      for_own_vectors(x, rows, [&](int round, int, uint4& place) {
        const Stored<T, 8> grad = values_of<T>(place), y = values_of<T>(given[round]);
        LZ_EACH(i, 8) norm.add_to_sums(i, grad[i], y[i], of_before);
      });
    }
  }
  if (has_norm) {
    add_over_threads<kIn>(of_before, reinterpret_cast<float*>(x_in(0).values),
                          partial_sums + blockIdx.x * 2 * kIn);
  }

  if (of_weight.m >= kOut) return;
  LZ_EACH(i, kWeightRows / 8) {
    LZ_EACH(j, kIn / 16) {
      const int64_t row = int64_t{blockIdx.x} * kOut + of_weight.row(i);
      store<float, 2>(partial, row * kIn + of_weight.column(j), of_weight.pair(i, j));
    }
  }
#endif
}

template <typename T>
auto kernel_for(int in, int out) {
  if (in == 32) return out == in ? differentiate_unit<T, 32, 32> : differentiate_unit<T, 32, 64>;
  if (in == 64) return out == in ? differentiate_unit<T, 64, 64> : differentiate_unit<T, 64, 128>;
  return out == in ? differentiate_unit<T, 128, 128> : differentiate_unit<T, 128, 256>;
}

int shared_bytes(const UnitGradient& sizes) {
  return 2 * Layout(sizes.in, sizes.out, sizes.group_size).end;
}

}  // namespace

bool has_unit_gradient(const UnitGradient& sizes) {
  const int64_t in = sizes.in, size = sizes.group_size;
  if (size_of(sizes.dtype) != 2 || !(in == 32 || in == 64 || in == 128)) return false;
  if (sizes.rows == 0 || (sizes.out != in && sizes.out != 2 * in)) return false;
  if (sizes.before.mean && !takes_norm(in)) return false;
  if (size != 1 && size != 16 && size != 32 && size != 64) return false;
  return running_generation() >= kAmpere && shared_bytes(sizes) <= max_shared_bytes();
}

void unit_gradient(const UnitGradient& in, CudaRuntime& runtime) {
  const int bytes = shared_bytes(in);
  const int resident = std::clamp(max_shared_bytes() / bytes, 1, resident_blocks(in.in));
  const int blocks = std::min<int64_t>(ceil_div(in.rows, kTileRows), multiprocessors() * resident);
  float* partial = runtime.scratch<float>(blocks * in.out * in.in);
  float* partial_sums = in.before.mean ? runtime.scratch<float>(blocks * 2 * in.in) : nullptr;
  const auto choose = in.dtype == DType::kFloat16 ? kernel_for<Half> : kernel_for<BFloat16>;
  launch(choose(in.in, in.out), {blocks, kThreads, static_cast<size_t>(bytes)}, runtime, in,
         partial, partial_sums);
  if (partial_sums) {
    finish_sums<2>(partial_sums, blocks, in.in, runtime,
                   GradientTotal<float>{in.before, in.of_before});
  }
  Kernels<CudaRuntime>::sum_columns(DType::kFloat32, blocks, in.out * in.in, partial, in.of_weight,
                                    runtime);
}

}  // namespace layerzoo::eager_layers
