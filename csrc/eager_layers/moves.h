// The kernels that move values about. Each is written for one element, and `for_each` runs it.
#pragma once

#include "eager_layers/kernels.h"
#include "norm_steps/step.h"

namespace layerzoo::eager_layers {

using namespace batch_norm;

template <typename W>
LZ_INLINE W read_as(const void* array, DType dtype, int64_t at) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[at];
  if (dtype == DType::kFloat64) return static_cast<const double*>(array)[at];
  if (dtype == DType::kFloat16) return static_cast<float>(static_cast<const Half*>(array)[at]);
  return static_cast<float>(static_cast<const BFloat16*>(array)[at]);
}

template <typename W>
LZ_INLINE void write_as(void* array, DType dtype, int64_t at, W value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[at] = value;
  } else if (dtype == DType::kFloat64) {
    static_cast<double*>(array)[at] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<Half*>(array)[at] = Half(static_cast<float>(value));
  } else {
    static_cast<BFloat16*>(array)[at] = BFloat16(static_cast<float>(value));
  }
}

inline bool needs_double(const Copy& copy) {
  return copy.to_type == DType::kFloat64 || copy.from_type == DType::kFloat64;
}

template <typename W>
LZ_INLINE W copied_value(const Copy& copy, int64_t row, int64_t column) {
  if (!copy.from) return 0;
  const int64_t at = row * copy.from_stride + column * copy.from_column_stride;
  W value = W(copy.scale) * read_as<W>(copy.from, copy.from_type, at);
  if (copy.other) {
    const int64_t beside = row * copy.other_stride + column;
    value += W(copy.other_scale) * read_as<W>(copy.other, copy.from_type, beside);
  }
  return copy.counted && !copy.counted[row] ? as_pivot(value) : value;
}

template <typename T>
struct ColumnSums : Step<T, 1, 1> {
  static constexpr int kBatch = kOnGpu ? 8 : 1;
  const void* values;
  int64_t channels;

  LZ_INLINE Nothing prepare(int64_t) const { return {}; }
  LZ_INLINE Stored<T, 1> fetch(int64_t row, int64_t channel) const {
    return load<T, 1>(values, row * channels + channel);
  }
  LZ_INLINE void finish(Nothing, const Stored<T, 1>& value, int64_t, int64_t,
                        Sums<Wide<T>, 1, 1>& sums) const {
    sums[0][0] += value[0];
  }
};

template <typename W>
struct FillSlot {
  Balls balls;
  Divisor per_ball, per_cloud;
  int32_t* index;
  W* offsets;

  LZ_INLINE void operator()(int64_t slot) const {
    const int64_t ball = per_ball.quotient(slot), found = balls.found[slot];
    const int64_t point = found < 0 ? balls.found[ball * balls.slots] : found;
    const int64_t row = per_cloud.quotient(ball) * balls.points + point;
    index[slot] = point;
    LZ_EACH(axis, 3) {
      const W member = point < 0 ? 0 : element<W>(balls.coordinates, 3 * row + axis);
      offsets[3 * slot + axis] = member - element<W>(balls.centers, 3 * ball + axis);
    }
  }
};

template <typename T, bool kAddsBack>
struct MoveChosen {
  Chosen chosen;
  Divisor per_row, per_cloud;
  const T* from;
  T* to;

  LZ_INLINE void operator()(int64_t at) const {
    const int64_t row = per_row.quotient(at), cloud = per_cloud.quotient(row);
    const int64_t point = chosen.rows ? chosen.rows[row] : row - cloud * chosen.count;
    const int64_t in_all = at + (cloud * chosen.points + point - row) * chosen.channels;
    if constexpr (kAddsBack) {
      if (point >= 0) to[in_all] = T(Wide<T>(to[in_all]) + Wide<T>(from[at]));
    } else {
      to[at] = point >= 0 ? from[in_all] : T(0.0f);
    }
  }
};

// One channel of one group.
template <typename T>
struct PooledChannel {
  int64_t first, in_result;  // its place in the first piece, and that of its max in the result
  int64_t winner;            // the place of the first NaN, or else of the first maximum

  LZ_INLINE PooledChannel(const Pieces& pieces, int64_t at) {
    const int64_t group = at / pieces.channels, channel = at - group * pieces.channels;
    first = winner = group * pieces.pieces * pieces.channels + channel;
    in_result = pieces.with_mean ? at + group * pieces.channels : at;
    const T* largest = static_cast<const T*>(pieces.largest);
    Wide<T> best = largest[first];
    for (int64_t piece = 1; piece < pieces.pieces; ++piece) {
      const Wide<T> value = largest[first + piece * pieces.channels];
      if (best == best && !(value <= best)) best = value, winner = first + piece * pieces.channels;
    }
  }
};

template <typename T>
struct MergePieces {
  Pieces pieces;
  const Wide<T>* means;
  T* result;

  LZ_INLINE void operator()(int64_t at) const {
    const PooledChannel<T> own(pieces, at);
    result[own.in_result] = static_cast<const T*>(pieces.largest)[own.winner];
    if (!pieces.with_mean) return;
    Wide<T> mean = 0;
    for (int64_t piece = 0; piece < pieces.pieces; ++piece) {
      mean += means[own.first + piece * pieces.channels];
    }
    result[own.in_result + pieces.channels] = T(mean);
  }
};

template <typename T>
struct UnmergePieces {
  Pieces pieces;
  const T* grad;
  T* of_max;
  Wide<T>* of_mean;

  LZ_INLINE void operator()(int64_t at) const {
    const PooledChannel<T> own(pieces, at);
    const T high = grad[own.in_result];
    const Wide<T> even = pieces.with_mean ? Wide<T>(grad[own.in_result + pieces.channels]) : 0;
    for (int64_t piece = 0; piece < pieces.pieces; ++piece) {
      const int64_t place = own.first + piece * pieces.channels;
      of_max[place] = place == own.winner ? high : T(0.0f);
      if (pieces.with_mean) of_mean[place] = even;
    }
  }
};

template <typename Runtime>
void Kernels<Runtime>::sum_columns(DType dtype, int64_t rows, int64_t channels, const void* values,
                                   void* sums, Runtime& runtime) {
  dispatch(dtype, [&]<typename T>() {
    sweep(ColumnSums<T>{{}, values, channels}, Extent{rows, channels}, runtime,
          PlainTotal<Wide<T>>{static_cast<Wide<T>*>(sums), channels});
  });
}

template <typename Runtime>
void Kernels<Runtime>::fill(const Balls& balls, int32_t* index, void* offsets, Runtime& runtime) {
  dispatch(balls.wide, [&]<typename T>() {
    using W = Wide<T>;
    for_each(balls.clouds * balls.balls * balls.slots, runtime,
             FillSlot<W>{balls, Divisor(balls.slots), Divisor(balls.balls), index,
                         static_cast<W*>(offsets)});
  });
}

template <bool kAddsBack, typename Runtime>
void move_chosen(const Chosen& chosen, const void* from, void* to, Runtime& runtime) {
  dispatch(chosen.dtype, [&]<typename T>() {
    for_each(chosen.clouds * chosen.count * chosen.channels, runtime,
             MoveChosen<T, kAddsBack>{chosen, Divisor(chosen.channels), Divisor(chosen.count),
                                      static_cast<const T*>(from), static_cast<T*>(to)});
  });
}

template <typename Runtime>
void Kernels<Runtime>::take(const Chosen& chosen, const void* all, void* taken, Runtime& runtime) {
  move_chosen<false>(chosen, all, taken, runtime);
}

template <typename Runtime>
void Kernels<Runtime>::add_back(const Chosen& chosen, const void* taken, void* all,
                                Runtime& runtime) {
  move_chosen<true>(chosen, taken, all, runtime);
}

template <typename Runtime>
void Kernels<Runtime>::merge(const Pieces& pieces, const void* means, void* result,
                             Runtime& runtime) {
  dispatch(pieces.dtype, [&]<typename T>() {
    for_each(pieces.groups * pieces.channels, runtime,
             MergePieces<T>{pieces, static_cast<const Wide<T>*>(means), static_cast<T*>(result)});
  });
}

template <typename Runtime>
void Kernels<Runtime>::unmerge(const Pieces& pieces, const void* grad, void* of_max, void* of_mean,
                               Runtime& runtime) {
  dispatch(pieces.dtype, [&]<typename T>() {
    for_each(pieces.groups * pieces.channels, runtime,
             UnmergePieces<T>{pieces, static_cast<const T*>(grad), static_cast<T*>(of_max),
                              static_cast<Wide<T>*>(of_mean)});
  });
}

}  // namespace layerzoo::eager_layers
