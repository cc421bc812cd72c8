// The mathematics of one row, shared by the CPU and CUDA kernels.
#pragma once

#include <cmath>

#include "common/errors.h"
#include "cross_entropy/cross_entropy.h"

namespace layerzoo {

// A team shares a row's classes among its members. This is the team of one.
struct OneThread {
  static constexpr int kSize = 1;
  LZ_INLINE static int member() { return 0; }
  template <typename T>
  LZ_INLINE static T sum(T value) {
    return value;
  }
  template <typename T>
  LZ_INLINE static T max(T value) {
    return value;
  }
};

// The row's target, or -1 if it is ignored.
LZ_INLINE int64_t checked_target(const CrossEntropy& loss, int64_t row) {
  const int64_t target = loss.target[row];
  if (target == loss.ignore_index) return -1;
#ifdef __CUDA_ARCH__
  assert(target >= 0 && target < loss.classes && "target is out of range");
#else
  if (target < 0 || target >= loss.classes) {
    throw_out_of_range("target", target, 0, loss.classes - 1);
  }
#endif
  return target;
}

// What a row adds to a mean's numerator and denominator.
template <typename W>
struct WeightedLoss {
  W loss = 0, weight = 0;

  template <typename Other>
  LZ_INLINE void operator+=(const WeightedLoss<Other>& other) {
    loss += other.loss;
    weight += other.weight;
  }
};

template <typename Team, typename T>
class Row {
  using W = Wide<T>;

 public:
  LZ_INLINE Row(const CrossEntropy& loss, const T* logits, int target)
      : logits_(logits),
        weights_(static_cast<const W*>(loss.weight)),
        classes_(loss.classes),
        target_(target),
        gamma_(loss.focal_gamma),
        spread_(W(loss.label_smoothing) / classes_) {
    top_ = logit(target);
    for (int c = Team::member(); c < classes_; c += Team::kSize) {
      top_ = logit(c) > top_ ? logit(c) : top_;
    }
    top_ = Team::max(top_);

    // The other classes are summed apart, so that 1 - p stays exact for a confident row.
    for (int c = Team::member(); c < classes_; c += Team::kSize) {
      others_ += c == target ? 0 : std::exp(logit(c) - top_);
    }
    others_ = Team::sum(others_);
    own_ = std::exp(logit(target) - top_);
    const W log_total = own_ == 1 ? std::log1p(others_) : std::log(own_ + others_);

    pull_ = (1 - W(loss.label_smoothing)) * weight(target);
    plain_ = pull_ * (log_total - (logit(target) - top_));
    if (spread_ > 0) {
      W smoothed = 0;
      for (int c = Team::member(); c < classes_; c += Team::kSize) {
        smoothed += weight(c) * (log_total - (logit(c) - top_));
        all_weights_ += weight(c);
      }
      plain_ += spread_ * Team::sum(smoothed);
      all_weights_ = Team::sum(all_weights_);
    }
    if (gamma_ > 0) focus_ = std::pow(others_ / (own_ + others_), gamma_);
  }

  LZ_INLINE WeightedLoss<W> value() const { return {focus_ * plain_, weight(target_)}; }

  // `gradient` may be the logits themselves: each member overwrites only what it has read.
  LZ_INLINE void write_gradient(W upstream, T* gradient) const {
    const W scale = upstream * focus_, total = own_ + others_;
    const W hit = own_ / total, miss = others_ / total, smoothing = spread_ * all_weights_;
    // The focal factor's derivative, written without (1 - p)^(g - 1), which is infinite at p = 1.
    const W sharpening = gamma_ > 0 && hit > 0 && miss > 0 ? plain_ * gamma_ * hit : 0;
    const W slope = (pull_ + smoothing) / total;
    const W at_target = smoothing * hit - pull_ * miss - sharpening;
    for (int c = Team::member(); c < classes_; c += Team::kSize) {
      const W share = std::exp(logit(c) - top_);
      W term = slope * share;
      if (sharpening != 0) term += sharpening * (share / others_);
      if (c == target_) term = at_target;
      gradient[c] = static_cast<T>(scale * (term - spread_ * weight(c)));
    }
  }

 private:
  LZ_INLINE W logit(int c) const { return static_cast<W>(logits_[c]); }
  LZ_INLINE W weight(int c) const { return weights_ ? weights_[c] : 1; }

  const T* logits_;
  const W* weights_;
  int classes_, target_;
  W gamma_, spread_;
  W top_, own_, others_ = 0;  // the largest logit, and sums of exp(logit - top)
  W pull_, all_weights_ = 0;
  W plain_, focus_ = 1;  // the loss is their product
};

template <typename Team, typename T>
LZ_INLINE WeightedLoss<Wide<T>> row_loss(const CrossEntropy& loss, int64_t row, const T* logits,
                                         CrossEntropyResult result) {
  const int64_t target = checked_target(loss, row);
  const auto term =
      target < 0 ? WeightedLoss<Wide<T>>{} : Row<Team, T>(loss, logits, target).value();
  if (loss.reduction == Reduction::kNone && Team::member() == 0) {
    static_cast<Wide<T>*>(result.value)[row] = term.loss;
  }
  return term;
}

template <typename W>
LZ_INLINE void write_totals(const CrossEntropy& loss, WeightedLoss<double> total,
                            CrossEntropyResult result) {
  *static_cast<W*>(result.total_weight) = total.weight;
  if (loss.reduction == Reduction::kNone) return;
  *static_cast<W*>(result.value) =
      total.loss / (loss.reduction == Reduction::kMean ? total.weight : 1);
}

template <typename Team, typename T>
LZ_INLINE void row_gradient(const CrossEntropy& loss, int64_t row, const T* logits,
                            CrossEntropyUpstream upstream, T* gradient) {
  using W = Wide<T>;
  const int64_t target = checked_target(loss, row);
  if (target < 0) {
    for (int c = Team::member(); c < loss.classes; c += Team::kSize) gradient[c] = T{};
    return;
  }
  W grad = static_cast<const W*>(upstream.grad)[loss.reduction == Reduction::kNone ? row : 0];
  if (loss.reduction == Reduction::kMean) grad /= *static_cast<const W*>(upstream.total_weight);
  Row<Team, T>(loss, logits, target).write_gradient(grad, gradient);
}

}  // namespace layerzoo
