// The steps over rows, which are either stored or made on the fly from a gather and an offset.
#pragma once

#include "fused_layers/fused_layers.h"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

template <typename T, int V>
struct StoredRows {
  static constexpr int kOffsetAxes = 0;
  struct Constants {};
  struct Row {
    Stored<T, V> x;
    int32_t degree;
    LZ_INLINE bool is_present() const { return degree > 0; }
    LZ_INLINE Wide<T> value(const Constants&, int i) const { return x[i]; }
  };
  Rows y;

  explicit StoredRows(const Rows& rows) : y(rows) {}
  LZ_INLINE Constants prepare(int64_t) const { return {}; }
  LZ_INLINE Row fetch(int64_t row, int64_t channel) const {
    return {load<T, V>(y.x, row * y.channels + channel), y.degree ? y.degree[row] : 1};
  }
};

template <typename T, int V>
struct GatheredRows {
  using W = Wide<T>;
  static constexpr int kOffsetAxes = 3;
  struct Constants {
    Lanes<W, V> weight[3];
  };
  struct Row {
    Stored<T, V> x;
    W offset[3];
    LZ_INLINE bool is_present() const { return true; }
    LZ_INLINE W value(const Constants& constants, int i) const {
      const auto& weight = constants.weight;
      return x[i] + weight[0][i] * offset[0] + weight[1][i] * offset[1] + weight[2][i] * offset[2];
    }
  };
  Rows y;
  Divisor per_cloud;

  explicit GatheredRows(const Rows& rows) : y(rows), per_cloud(rows.rows) {}

  LZ_INLINE Constants prepare(int64_t channel) const {
    Constants constants;
    LZ_EACH(axis, 3) {
      LZ_EACH(i, V)
      constants.weight[axis][i] = element<W>(y.offset_weight, (channel + i) * 3 + axis);
    }
    return constants;
  }

  // The bounds are tested without an assertion, whose branch would keep a GPU from overlapping the
  // loads of several rows. An index outside them adds nothing, like an empty slot.
  LZ_INLINE Row fetch(int64_t row, int64_t channel) const {
    Row fetched = {};
    const int64_t point = y.index ? low_word(y.index, row) : 0;
    const int64_t source = y.index ? per_cloud.quotient(row) * y.points + point : row;
    if (static_cast<uint64_t>(point) < static_cast<uint64_t>(y.points)) {
      fetched.x = load<T, V>(y.x, source * y.channels + channel);
    }
    const W* offset = static_cast<const W*>(y.offsets) + row * 3;
    fetched.offset[0] = offset[0], fetched.offset[1] = offset[1], fetched.offset[2] = offset[2];
    return fetched;
  }
};

template <typename T, int V, typename Source>
struct RowMoments : Step<T, V, 2, 4> {
  using W = Wide<T>;
  struct Constants {
    typename Source::Constants source;
    Lanes<W, V> pivot;
  };
  Source source;
  Moments moments;

  LZ_INLINE Constants prepare(int64_t channel) const {
    Constants constants = {source.prepare(channel)};
    const auto first = source.fetch(0, channel);
    LZ_EACH(i, V) constants.pivot[i] = as_pivot(first.value(constants.source, i));
    return constants;
  }
  LZ_INLINE auto fetch(int64_t row, int64_t channel) const { return source.fetch(row, channel); }
  LZ_INLINE void finish(const Constants& constants, const typename Source::Row& y, int64_t row,
                        int64_t channel, Sums<W, V, 2>& sums) const {
    LZ_EACH(i, V) {
      const W centred = y.value(constants.source, i) - constants.pivot[i];
      sums[0][i] += centred;
      sums[1][i] += centred * centred;
    }
    if (row == 0) leave_pivot(moments, channel, constants.pivot);
  }
};

template <typename Source, typename Form>
struct RowConstants {
  typename Source::Constants source;
  Form norm;
};

template <typename T, int V, typename Source>
struct RowApply : Step<T, V, 0, 4> {
  using W = Wide<T>;
  using Constants = RowConstants<Source, Affine<W, V>>;
  Source source;
  Norm norm;
  void* result;

  LZ_INLINE Constants prepare(int64_t channel) const {
    return {source.prepare(channel), {norm, channel}};
  }
  LZ_INLINE auto fetch(int64_t row, int64_t channel) const { return source.fetch(row, channel); }
  LZ_INLINE void finish(const Constants& constants, const typename Source::Row& y, int64_t row,
                        int64_t channel, Sums<W, V, 0>&) const {
    Lanes<W, V> activated = {};
    if (y.is_present()) {
      LZ_EACH(i, V) activated[i] = constants.norm.activate(i, y.value(constants.source, i));
    }
    store<T, V>(result, row * source.y.channels + channel, activated);
  }
};

template <typename T, int V, typename Source>
struct RowAndGradient {
  typename Source::Row y;
  Stored<T, V> grad;
};

template <typename T, int V, typename Source>
struct RowSums : Step<T, V, 2, 4> {
  using W = Wide<T>;
  using Constants = RowConstants<Source, Affine<W, V>>;
  using Fetched = RowAndGradient<T, V, Source>;
  Source source;
  Norm norm;
  const void* grad;

  LZ_INLINE Constants prepare(int64_t channel) const {
    return {source.prepare(channel), {norm, channel}};
  }
  LZ_INLINE Fetched fetch(int64_t row, int64_t channel) const {
    return {source.fetch(row, channel), load<T, V>(grad, row * source.y.channels + channel)};
  }
  LZ_INLINE void finish(const Constants& constants, const Fetched& row, int64_t, int64_t,
                        Sums<W, V, 2>& sums) const {
    if (!row.y.is_present()) return;
    LZ_EACH(i, V) {
      constants.norm.add_to_sums(i, row.grad[i], row.y.value(constants.source, i), sums);
    }
  }
};

template <typename T, int V, typename Source>
struct RowBackward : Step<T, V, Source::kOffsetAxes, Source::kOffsetAxes ? 2 : 4> {
  using W = Wide<T>;
  using Constants = RowConstants<Source, Gradient<W, V>>;
  using Fetched = RowAndGradient<T, V, Source>;
  Source source;
  Norm norm;
  const void* grad;
  NormSums batch_sums;
  void* grad_y;

  LZ_INLINE Constants prepare(int64_t channel) const {
    return {source.prepare(channel), {norm, batch_sums, channel}};
  }
  LZ_INLINE Fetched fetch(int64_t row, int64_t channel) const {
    return {source.fetch(row, channel), load<T, V>(grad, row * source.y.channels + channel)};
  }
  LZ_INLINE void finish(const Constants& constants, const Fetched& fetched, int64_t row,
                        int64_t channel, Sums<W, V, Source::kOffsetAxes>& sums) const {
    Lanes<W, V> result;
    LZ_EACH(i, V) {
      result[i] = constants.norm.of_y(i, fetched.grad[i], fetched.y.value(constants.source, i));
    }
    if constexpr (Source::kOffsetAxes > 0) {
      LZ_EACH(axis, 3) { LZ_EACH(i, V) sums[axis][i] += result[i] * fetched.y.offset[axis]; }
    }
    if (grad_y) store<T, V>(grad_y, row * source.y.channels + channel, result);
  }
};

// with_source(y, [&]<typename T, int V>(const auto& source, Extent extent) { ... });
template <typename Body>
void with_source(const Rows& y, const Body& body) {
  const Extent extent = {y.clouds * y.rows, y.channels};
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    if (y.is_gathered) {
      body.template operator()<T, V>(GatheredRows<T, V>(y), extent);
    } else {
      body.template operator()<T, V>(StoredRows<T, V>(y), extent);
    }
  });
}

template <typename Runtime>
void RowSteps<Runtime>::moments(const Rows& y, const Moments& moments, Runtime& runtime) {
  with_source(y, [&]<typename T, int V, typename Source>(const Source& source, Extent extent) {
    sweep(RowMoments<T, V, Source>{{}, source, moments}, extent, runtime,
          MomentsTotal<Wide<T>>{moments, y.channels, extent.items});
  });
}

template <typename Runtime>
void RowSteps<Runtime>::apply(const Rows& y, const Norm& norm, void* result, Runtime& runtime) {
  with_source(y, [&]<typename T, int V, typename Source>(const Source& source, Extent extent) {
    sweep(RowApply<T, V, Source>{{}, source, norm, result}, extent, runtime);
  });
}

template <typename Runtime>
void RowSteps<Runtime>::sums(const Rows& y, const Norm& norm, const void* grad,
                             const NormSums& sums, Runtime& runtime) {
  with_source(y, [&]<typename T, int V, typename Source>(const Source& source, Extent extent) {
    sweep(RowSums<T, V, Source>{{}, source, norm, grad}, extent, runtime,
          GradientTotal<Wide<T>>{norm, sums});
  });
}

template <typename Runtime>
void RowSteps<Runtime>::backward(const Rows& y, const Norm& norm, const void* grad,
                                 const NormSums& sums, void* grad_y, void* grad_offset_weight,
                                 Runtime& runtime) {
  with_source(y, [&]<typename T, int V, typename Source>(const Source& source, Extent extent) {
    sweep(RowBackward<T, V, Source>{{}, source, norm, grad, sums, grad_y}, extent, runtime,
          PlainTotal<Wide<T>>{static_cast<Wide<T>*>(grad_offset_weight), y.channels});
  });
}

}  // namespace layerzoo::batch_norm
