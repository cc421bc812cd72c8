// The steps over groups of stored rows. An item is one piece of a group.
#pragma once

#include "fused_layers/fused_layers.h"
#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

template <typename T, int V, int kSums>
struct PieceStep : LoopStep<T, V, kSums, 8> {
  using LoopStep<T, V, kSums, 8>::kAhead;
  Groups y;
  Divisor per_group;

  explicit PieceStep(const Groups& groups) : y(groups), per_group(groups.pieces()) {}
  Extent extent() const {
    return {y.groups * y.pieces(), y.channels, y.size < kPiece ? y.size : kPiece};
  }

  // Calls visit(row, slot, the row's offset in x) for the piece's rows, in order.
  template <typename Visit>
  LZ_INLINE void for_rows(int64_t piece, int64_t channel, const Visit& visit) const {
    const int64_t group = per_group.quotient(piece),
                  skipped = (piece - group * y.pieces()) * kPiece;
    const int count = y.size - skipped < kPiece ? y.size - skipped : kPiece;
    int64_t offset = (group * y.size + skipped) * y.channels + channel;
    int slot = 0;
    for (; slot + kAhead <= count; slot += kAhead, offset += kAhead * y.channels) {
      Stored<T, V> rows[kAhead];
      LZ_EACH(i, kAhead) rows[i] = load<T, V>(y.x, offset + i * y.channels);
      LZ_EACH(i, kAhead) visit(rows[i], slot + i, offset + i * y.channels);
    }
    if constexpr (kAhead > 1) {
      LZ_KEEP_LOOP
      for (; slot < count; ++slot, offset += y.channels)
        visit(load<T, V>(y.x, offset), slot, offset);
    }
  }
};

template <typename T, int V>
struct PoolMoments : PieceStep<T, V, 2> {
  using W = Wide<T>;
  const void* weight;
  Moments moments;
  void* best;
  int16_t* slot;

  LZ_INLINE Pooling<W, V> prepare(int64_t channel) const {
    const auto row = load<T, V>(this->y.x, channel);
    Lanes<W, V> first;
    LZ_EACH(i, V) first[i] = row[i];
    return {first, weight, channel};
  }

  LZ_INLINE void finish(const Pooling<W, V>& pooling, Nothing, int64_t piece, int64_t channel,
                        Sums<W, V, 2>& sums) const {
    GroupScan<W, V> scan;
    this->for_rows(piece, channel, [&](const Stored<T, V>& row, int at, int64_t) {
      scan.add(row, at, pooling.pivot, pooling.direction);
    });
    scan.close(sums);
    store<T, V>(best, piece * this->y.channels + channel, scan.best);
    store<int16_t, V>(slot, piece * this->y.channels + channel, scan.slot);
    if (piece == 0) leave_pivot(moments, channel, pooling.pivot);
  }
};

template <typename T, int V>
struct PoolMean : PieceStep<T, V, 0> {
  using W = Wide<T>;
  Norm norm;
  void* mean;

  LZ_INLINE Affine<W, V> prepare(int64_t channel) const { return {norm, channel}; }

  LZ_INLINE void finish(const Affine<W, V>& affine, Nothing, int64_t piece, int64_t channel,
                        Sums<W, V, 0>&) const {
    Lanes<W, V> sum = {};
    this->for_rows(piece, channel, [&](const Stored<T, V>& row, int, int64_t) {
      LZ_EACH(i, V) sum[i] += affine.activate(i, row[i]);
    });
    const W share = W{1} / this->y.size;
    LZ_EACH(i, V) sum[i] *= share;
    store<W, V>(mean, piece * this->y.channels + channel, sum);
  }
};

// The gradient of one piece's activations.
template <typename T, int V>
struct PieceGradient {
  using W = Wide<T>;
  Lanes<W, V> everywhere = {}, at_best;
  Lanes<int, V> best;

  LZ_INLINE PieceGradient(const Groups& y, const PooledGradient& grad, int64_t offset) {
    const auto of_max = load<T, V>(grad.of_max, offset);
    const auto slot = load<int16_t, V>(grad.slot, offset);
    if (grad.of_mean) {
      const auto of_mean = load<W, V>(grad.of_mean, offset);
      const W share = W{1} / y.size;
      LZ_EACH(i, V) everywhere[i] = of_mean[i] * share;
    }
    LZ_EACH(i, V) at_best[i] = everywhere[i] + of_max[i], best[i] = slot[i];
  }

  LZ_INLINE W at(int slot, int i) const {
    const W high = at_best[i], low = everywhere[i];
    return slot == best[i] ? high : low;
  }
};

template <typename T, int V>
struct PoolSums : PieceStep<T, V, 2> {
  using W = Wide<T>;
  Norm norm;
  PooledGradient grad;

  LZ_INLINE Affine<W, V> prepare(int64_t channel) const { return {norm, channel}; }

  LZ_INLINE void finish(const Affine<W, V>& affine, Nothing, int64_t piece, int64_t channel,
                        Sums<W, V, 2>& sums) const {
    const PieceGradient<T, V> upstream(this->y, grad, piece * this->y.channels + channel);
    this->for_rows(piece, channel, [&](const Stored<T, V>& row, int slot, int64_t) {
      LZ_EACH(i, V) affine.add_to_sums(i, upstream.at(slot, i), row[i], sums);
    });
  }
};

template <typename T, int V>
struct PoolBackward : PieceStep<T, V, 0> {
  using W = Wide<T>;
  Norm norm;
  PooledGradient grad;
  NormSums batch_sums;
  void* grad_y;

  LZ_INLINE Gradient<W, V> prepare(int64_t channel) const { return {norm, batch_sums, channel}; }

  LZ_INLINE void finish(const Gradient<W, V>& gradient, Nothing, int64_t piece, int64_t channel,
                        Sums<W, V, 0>&) const {
    const PieceGradient<T, V> upstream(this->y, grad, piece * this->y.channels + channel);
    this->for_rows(piece, channel, [&](const Stored<T, V>& row, int slot, int64_t offset) {
      Lanes<W, V> result;
      LZ_EACH(i, V) result[i] = gradient.of_y(i, upstream.at(slot, i), row[i]);
      store<T, V>(grad_y, offset, result);
    });
  }
};

template <typename Runtime>
void PoolSteps<Runtime>::moments(const Groups& y, const void* weight, const Moments& moments,
                                 void* best, int16_t* slot, Runtime& runtime) {
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    const PoolMoments<T, V> step{PieceStep<T, V, 2>(y), weight, moments, best, slot};
    sweep(step, step.extent(), runtime,
          MomentsTotal<Wide<T>>{moments, y.channels, y.groups * y.size});
  });
}

template <typename Runtime>
void PoolSteps<Runtime>::mean(const Groups& y, const Norm& norm, void* mean, Runtime& runtime) {
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    const PoolMean<T, V> step{PieceStep<T, V, 0>(y), norm, mean};
    sweep(step, step.extent(), runtime);
  });
}

template <typename Runtime>
void PoolSteps<Runtime>::sums(const Groups& y, const Norm& norm, const PooledGradient& grad,
                              const NormSums& sums, Runtime& runtime) {
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    const PoolSums<T, V> step{PieceStep<T, V, 2>(y), norm, grad};
    sweep(step, step.extent(), runtime, GradientTotal<Wide<T>>{norm, sums});
  });
}

template <typename Runtime>
void PoolSteps<Runtime>::backward(const Groups& y, const Norm& norm, const PooledGradient& grad,
                                  const NormSums& sums, void* grad_y, Runtime& runtime) {
  with_lanes(y.dtype, y.channels, [&]<typename T, int V>() {
    const PoolBackward<T, V> step{PieceStep<T, V, 0>(y), norm, grad, sums, grad_y};
    sweep(step, step.extent(), runtime);
  });
}

}  // namespace layerzoo::batch_norm
