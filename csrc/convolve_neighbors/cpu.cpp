// A thread takes a chunk of rows, and lists each slot's filled entries in it, so no work goes to
// empty ones. Both products are built from one block of sums that stays in vector registers.
#include <algorithm>
#include <cstring>
#include <vector>

#include "convolve_neighbors/convolve_neighbors.h"

namespace layerzoo {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kBlockVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kBlockVectors = 2;
#else
constexpr int kVectorBytes = 16, kBlockVectors = 2;
#endif
constexpr int kBlockRows = 6;
constexpr int64_t kChunkRows = 256;

template <typename W>
constexpr int kLanes = kVectorBytes / sizeof(W);

// sums[r][column + ...] += sum over d < depth of left[r][d * left_step] * right[d * width + ...]
template <int kVectors, typename W>
__attribute__((optimize("fp-contract=fast"))) void add_block(W* const* sums, int64_t column,
                                                             const W* const* left,
                                                             int64_t left_step, const W* right,
                                                             int64_t width, int64_t depth) {
  typedef W Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(W))));
  Vector block[kBlockRows][kVectors] = {};
  for (int64_t d = 0; d < depth; ++d) {
    const Vector* row = reinterpret_cast<const Vector*>(right + d * width + column);
#pragma GCC unroll 8
    for (int r = 0; r < kBlockRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) block[r][v] += left[r][d * left_step] * row[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kBlockRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      reinterpret_cast<Vector*>(sums[r] + column)[v] += block[r][v];
  }
}

// The same for `rows` rows, a multiple of kBlockRows, and all `width` columns.
template <int kVectors = kBlockVectors, typename W>
void add_product(W* const* sums, int64_t rows, const W* const* left, int64_t left_step,
                 const W* right, int64_t width, int64_t depth, int64_t column = 0) {
  for (; column + kVectors * kLanes<W> <= width; column += kVectors * kLanes<W>) {
    for (int64_t r = 0; r < rows; r += kBlockRows) {
      add_block<kVectors>(sums + r, column, left + r, left_step, right, width, depth);
    }
  }
  if constexpr (kVectors > 1) {
    add_product<kVectors / 2>(sums, rows, left, left_step, right, width, depth, column);
  }
}

template <typename T>
void widen_row(const void* array, int64_t row, int64_t channels, Wide<T>* wide) {
  std::copy_n(static_cast<const T*>(array) + row * channels, channels, wide);
}

template <typename T>
const Wide<T>* wide_features(const Convolution& job, CpuRuntime& runtime) {
  if constexpr (std::is_same_v<T, Wide<T>>) return static_cast<const T*>(job.features);
  const int64_t channels = job.in_channels;
  Wide<T>* wide = runtime.scratch<Wide<T>>(job.sources * channels);
  runtime.parallel_for(job.sources, grain_for(channels), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      widen_row<T>(job.features, row, channels, wide + row * channels);
    }
  });
  return wide;
}

// (K, C, width), rounded to the features' type as on a GPU.
template <typename T, typename W = Wide<T>>
const W* padded_weights(const Convolution& job, int64_t width, CpuRuntime& runtime) {
  const int64_t channels = job.in_channels;
  W* weights = runtime.scratch<W>(job.slots * channels * width);
  runtime.parallel_for(job.slots * channels, grain_for(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t n = 0; n < width; ++n) {
        const int64_t place = job.weight_place(row / channels, row % channels, n);
        weights[row * width + n] = n < job.out_channels ? W(T(job.weight.at<W>(place))) : 0;
      }
    }
  });
  return weights;
}

// Sums a chunk of rows into (kChunkRows + 1, width); the last row takes what fills up a block.
template <typename W>
void sum_chunk(const Convolution& job, int64_t first, int64_t rows, const W* features,
               const W* weights, int64_t width, W* sums) {
  std::vector<W*> targets;
  std::vector<const W*> sources;
  std::fill_n(sums, rows * width, W{0});
  for (int64_t slot = 0; slot < job.slots; ++slot) {
    targets.clear();
    sources.clear();
    for (int64_t row = 0; row < rows; ++row) {
      int64_t source = job.index[(first + row) * job.slots + slot];
      while (checked_index(source, job.sources) >= 0) {
        targets.push_back(sums + row * width);
        sources.push_back(features + source * job.in_channels);
        __builtin_prefetch(sources.back());
        source = job.links ? job.links[source * job.slots + slot] : -1;
      }
    }
    const int64_t count = round_up(targets.size(), kBlockRows);
    targets.resize(count, sums + kChunkRows * width);
    sources.resize(count, features);
    add_product(targets.data(), count, sources.data(), 1, weights + slot * job.in_channels * width,
                width, job.in_channels);
  }
}

// A loop for each step, so that each turns into vector code.
template <typename T, typename W>
void finish_row(W* __restrict sums, int64_t channels, const W* scale, const W* shift,
                const T* residual, W slope, T* __restrict out) {
  for (int64_t n = 0; n < channels; ++n) sums[n] = sums[n] * scale[n] + shift[n];
  if (residual) {
    for (int64_t n = 0; n < channels; ++n) sums[n] += W(residual[n]);
  }
  if (slope != 1) {
    for (int64_t n = 0; n < channels; ++n) sums[n] = leaky_relu(sums[n], slope);
  }
  for (int64_t n = 0; n < channels; ++n) out[n] = sums[n];
}

template <typename T, typename W = Wide<T>>
void convolve(const Convolution& job, CpuRuntime& runtime) {
  const int64_t channels = job.out_channels, width = round_up(channels, kLanes<W>);
  const W* features = wide_features<T>(job, runtime);
  const W* weights = padded_weights<T>(job, width, runtime);
  std::vector<W> scale(channels), shift(channels);
  for (int64_t n = 0; n < channels; ++n) job.epilogue.fold(n, scale[n], shift[n]);
  const T* residual = static_cast<const T*>(job.epilogue.residual);
  const W slope = job.epilogue.negative_slope;

  runtime.parallel_for(ceil_div(job.rows, kChunkRows), 1, [&](int64_t begin, int64_t end) {
    std::vector<W> sums((kChunkRows + 1) * width);
    for (int64_t first = begin * kChunkRows; first < end * kChunkRows; first += kChunkRows) {
      const int64_t rows = std::min(kChunkRows, job.rows - first);
      sum_chunk(job, first, rows, features, weights, width, sums.data());
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = (first + row) * channels;
        finish_row(&sums[row * width], channels, scale.data(), shift.data(),
                   residual ? residual + at : nullptr, slope, static_cast<T*>(job.out) + at);
      }
    }
  });
}

// Adds what rows [first, last) give to slots [first_slot, last_slot) of (K, height, width) sums.
template <typename T, typename W = Wide<T>>
void correlate_rows(const WeightGradient& job, int64_t first, int64_t last, int64_t first_slot,
                    int64_t last_slot, int64_t height, int64_t width, W* sums) {
  std::vector<W> features(kChunkRows * height), grads(kChunkRows * width);
  std::vector<const W*> channels(height);
  std::vector<W*> targets(height);
  for (int64_t c = 0; c < height; ++c) channels[c] = features.data() + c;
  for (int64_t chunk = first; chunk < last; chunk += kChunkRows) {
    for (int64_t slot = first_slot; slot < last_slot; ++slot) {
      int64_t count = 0;
      for (int64_t row = chunk; row < std::min(last, chunk + kChunkRows); ++row) {
        const int64_t source = checked_index(job.index[row * job.slots + slot], job.sources);
        if (source < 0) continue;
        widen_row<T>(job.features, job.transposed ? row : source, job.in_channels,
                     &features[count * height]);
        widen_row<T>(job.grads, job.transposed ? source : row, job.out_channels,
                     &grads[count++ * width]);
      }
      if (count == 0) continue;
      for (int64_t c = 0; c < height; ++c) targets[c] = sums + (slot * height + c) * width;
      add_product(targets.data(), height, channels.data(), height, grads.data(), width, count);
    }
  }
}

// The rows are split by the sizes alone, so the number of threads doesn't change the sums.
template <typename T, typename W = Wide<T>>
void correlate(const WeightGradient& job, CpuRuntime& runtime) {
  constexpr int64_t kTasks = 32, kMostPartialSums = 1 << 22;
  const int64_t height = round_up(job.in_channels, kBlockRows);
  const int64_t width = round_up(job.out_channels, kLanes<W>), size = job.slots * height * width;
  const int64_t splits = std::clamp<int64_t>(
      std::min(job.rows / (8 * kChunkRows), kMostPartialSums / size), 1, kTasks);
  const int64_t groups = std::min(job.slots, ceil_div(kTasks, splits));
  W* sums = runtime.scratch<W>(splits * size);
  runtime.parallel_for(splits * groups, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t split = task / groups, group = task % groups;
      const int64_t from = group * job.slots / groups, to = (group + 1) * job.slots / groups;
      W* own = sums + split * size;
      std::fill(own + from * height * width, own + to * height * width, W{0});
      correlate_rows<T>(job, split * job.rows / splits, (split + 1) * job.rows / splits, from, to,
                        height, width, own);
    }
  });
  const auto add_up = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      W* total = sums + (row / job.in_channels * height + row % job.in_channels) * width;
      for (int64_t split = 1; split < splits; ++split) {
        for (int64_t n = 0; n < width; ++n) total[n] += total[split * size + n];
      }
      for (int64_t n = 0; n < job.out_channels; ++n) {
        job.write<T>(row * job.out_channels + n, total[n]);
      }
    }
  };
  runtime.parallel_for(job.slots * job.in_channels, grain_for(splits * width), add_up);
}

}  // namespace

LZ_VARIANTS(convolve_neighbors, convolve, Convolution, CpuRuntime)
LZ_VARIANTS(weight_gradient, correlate, WeightGradient, CpuRuntime)

}  // namespace layerzoo
