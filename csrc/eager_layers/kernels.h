// The kernels that only whole layers need. Arrays are contiguous unless they have strides.
#pragma once

#include "norm_steps/norm.h"

namespace layerzoo::eager_layers {

// to[r, c] = scale * from[r, c] + other_scale * other[r, c], between any two types.
struct Copy {
  int64_t rows, columns;
  void* to;
  int64_t to_stride;
  const void* from;  // or null for zeros
  int64_t from_stride, from_column_stride;
  DType to_type, from_type;
  double scale = 1;
  const void* other = nullptr;  // of from_type, with adjacent columns
  int64_t other_stride = 0;
  double other_scale = 1;
  const bool* counted = nullptr;  // (rows,): in the other rows, NaN and inf become 0
};

// One launch takes this many.
constexpr int kCopiesAtOnce = 20;

// The balls of a set abstraction, whose empty slots repeat the first.
struct Balls {
  DType wide;
  int64_t clouds, points, balls, slots;  // B, N, M, K
  const void *coordinates, *centers;     // (B, N, 3), (B, M, 3)
  Indices found;                         // (B, M, K)
};

// Rows chosen[b, m] of each cloud, or its first M. No row is chosen twice, and -1 is none.
struct Chosen {
  DType dtype;
  int64_t clouds, points, count, channels;  // B, N, M, C
  Indices rows;                             // (B, M), or null
};

// What the pieces of long groups were pooled to, as in fused_layers.h.
struct Pieces {
  DType dtype;
  int64_t groups, pieces, channels;
  const void* largest;  // (R, pieces, C)
  bool with_mean;       // so that a group's row is its max, then its mean
};

// NeighborConv's filter on channel-last maps, whose C channels are a third for each axis a:
//   result[i, c] = sum_j maps[index[i, j], c] * (taps[j, c] + slopes[j, c] * offset)
// where offset = (coordinates[index[i, j], a] - coordinates[i, a]) * scales[i].
struct Filter {
  DType dtype;
  int64_t clouds, points, slots, channels;        // B, N, K, C
  Indices index;                                  // (B, N, K)
  const void *coordinates, *scales;               // (B, N, 3) and (B, N), wide
  const void* maps = nullptr;                     // (B, N, C)
  const void *taps = nullptr, *slopes = nullptr;  // (K, C), wide
  int64_t result_stride = 0;                      // also of its gradient; a multiple of 8
};

template <typename Runtime>
struct Kernels {
  static void copy(const Copy* copies, int count, Runtime& runtime);
  // Of (rows, channels) values; wide.
  static void sum_columns(DType dtype, int64_t rows, int64_t channels, const void* values,
                          void* sums, Runtime& runtime);

  // `index` is (B, M, K), and `offsets` (B, M, K, 3), from each centre to its members.
  static void fill(const Balls& balls, int32_t* index, void* offsets, Runtime& runtime);
  static void take(const Chosen& chosen, const void* all, void* taken, Runtime& runtime);
  static void add_back(const Chosen& chosen, const void* taken, void* all, Runtime& runtime);

  // `means` and `of_mean` are (R, pieces, C) and wide.
  static void merge(const Pieces& pieces, const void* means, void* result, Runtime& runtime);
  static void unmerge(const Pieces& pieces, const void* grad, void* of_max, void* of_mean,
                      Runtime& runtime);

  // The scales that give each point's offsets a root mean square of 1, and whether it has any.
  static void measure(const Filter& filter, void* scales, bool* has_neighbor, Runtime& runtime);
  static void filter(const Filter& filter, void* result, Runtime& runtime);
  // `order` is as in EdgeSteps::backward. `of_weights` is (2, K, C): of the taps, then the slopes.
  static void filter_gradients(const Filter& filter, const void* grad, const int64_t* order,
                               void* of_maps, void* of_weights, Runtime& runtime);
};

}  // namespace layerzoo::eager_layers
