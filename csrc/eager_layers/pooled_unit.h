// Forward and backward through a unit that pools groups of rows.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

// A unit with no bias, then the max over the rows of each group of x (..., K, C).
class PooledUnit {
 public:
  // `leading` are the sizes of x but the last.
  PooledUnit(Pass& pass, Unit& unit, const Sizes& leading, bool with_mean)
      : pass_(pass), unit_(unit), with_mean_(with_mean), sizes_(leading) {
    require(unit.has_norm && !unit.bias && !leading.empty(), "groups, and a norm to pool");
    const int64_t size = leading.back();
    sizes_.back() = (with_mean ? 2 : 1) * unit.channels();
    int64_t groups = 1;
    for (size_t axis = 0; axis + 1 < leading.size(); ++axis) groups *= leading[axis];
    y_ = {pass.dtype, groups, size, unit.channels(), nullptr};
  }

  // Where a kernel can, it takes over the norm and the activation of the unit before, whose y is
  // then given as x.
  void offer(Unit& before) { before_ = is_projected() ? &before : nullptr; }
  bool has_taken_over() const { return before_ != nullptr; }

  // `residual` joins the max before an activation of `slope`, in place of the unit's own.
  Array forward(const Array& x, const Optional& residual = {}, double slope = 1) {
    push_operands(pass_, unit_, x);
    const Array best = pass_.empty(pooled());
    const Array slot = pass_.empty(pooled(), ScalarType::Short);
    Optional y;
    if (!is_projected()) y = stored(x, *unit_.cast_weight);
    if (y && keeps_y()) pass_.push(*y);
    const Moments moments = new_moments(pass_, unit_);
    if (y) {
      PoolSteps<DeviceRuntime>::moments(y_, unit_.norm.weight, moments, best.data(),
                                        slot.data<int16_t>(), pass_.runtime);
    } else {
#ifdef USE_CUDA
      ProjectedGroups input = projected(x.data(), unit_.cast_weight->data());
      if (before_) input.before = before_->norm;
      projected_moments(input, unit_.norm.weight, moments, best.data(), slot.data<int16_t>(),
                        pass_.runtime);
#endif
    }
    pass_.push(best), pass_.push(slot);

    ActivatedRows rows = rows_of(best);
    Norm norm = unit_.norm;
    if (residual) {
      require(!has_pieces(), "short groups with a residual");
      rows.residual = residual->data(), norm.slope = slope;
    }
    const Array largest = has_pieces() ? pass_.empty(pooled()) : pass_.empty(sizes_, Use::kResult);
    Activation::apply(rows, norm, largest.data(), pass_.runtime);
    if (residual || has_pieces()) pass_.push(largest);
    if (!has_pieces()) return largest;

    void* means = with_mean_ ? scratch_wide() : nullptr;
    if (with_mean_) PoolSteps<DeviceRuntime>::mean(y_, norm, means, pass_.runtime);
    const Array result = pass_.empty(sizes_, Use::kResult);
    Run::merge(pieces(largest), means, result.data(), pass_.runtime);
    return result;
  }

  // With a residual, its gradient is written to `of_residual`.
  Optional backward(const Array& grad, Need of_x, const Optional& of_residual = {},
                    double slope = 1) {
    const Optional largest = of_residual || has_pieces() ? Optional(pass_.pop()) : Optional();
    const Array slot = pass_.pop(), best = pass_.pop();
    pop_moments(pass_, unit_);
    PooledGradient upstream = {grad.data(), slot.data<int16_t>(), nullptr};
    const Optional of_max = has_pieces() ? Optional(pass_.empty(pooled())) : Optional();
    if (of_max) {
      void* of_mean = with_mean_ ? scratch_wide() : nullptr;
      Run::unmerge(pieces(*largest), upstream.of_max, of_max->data(), of_mean, pass_.runtime);
      upstream.of_max = of_max->data(), upstream.of_mean = of_mean;
    }

    const bool is_stored = !is_projected();
    Optional y = is_stored && keeps_y() ? Optional(pass_.pop()) : Optional();
    const Array weight = pass_.pop();
    Array x = pass_.pop();
    if (before_ && before_->of_batch) use_moments(*before_, pass_.push(pass_.pop()));
    pass_.push(x), pass_.push(weight);  // for the linear map's gradient
    if (y) {
      y_.x = y->data();
    } else if (is_stored) {
      y = stored(x, weight);
    }

    const NormSums sums = norm_gradients(pass_, unit_);
    if (with_mean_) {
      PoolSteps<DeviceRuntime>::sums(y_, unit_.norm, upstream, sums, pass_.runtime);
    } else {
      ActivatedRows rows = rows_of(best);
      Norm norm = unit_.norm;
      void* gated = of_residual ? of_residual->data() : nullptr;
      if (gated) rows.residual = largest->data(), norm.slope = slope;
      Activation::sums(rows, norm, upstream.of_max, gated, sums, pass_.runtime);
      if (gated) upstream.of_max = gated;
    }

    if (!is_stored) {
      Optional grad_x = backward_at_once(pass_, unit_, of_x, upstream.of_max, y_.size, best.data(),
                                         upstream.slot, before_);
      if (grad_x) return grad_x;
    }
    if (before_) {
      pass_.pop(), pass_.pop();
      x = pass_.push(activate(pass_, *before_, x)), pass_.push(weight);
    }
    const Array grad_y = pass_.empty_like(x, unit_.channels());
    if (y) {
      PoolSteps<DeviceRuntime>::backward(y_, unit_.norm, upstream, batch_sums(pass_, unit_),
                                         grad_y.data(), pass_.runtime);
    } else {
#ifdef USE_CUDA
      projected_backward(projected(x.data(), weight.data()), unit_.norm, upstream, best.data(),
                         batch_sums(pass_, unit_), grad_y.data(), pass_.runtime);
#endif
    }
    y.reset();
    return linear_backward(pass_, unit_, grad_y, of_x);
  }

 private:
  // Up to here, a second product takes longer than keeping the first costs memory.
  static constexpr int64_t kFewValues = 1 << 22;

  Sizes pooled() const { return {y_.groups, y_.pieces(), y_.channels}; }
  bool has_pieces() const { return with_mean_ || y_.pieces() > 1; }
  bool keeps_y() const { return with_mean_ || y_.groups * y_.size * y_.channels <= kFewValues; }
  Pieces pieces(const Array& largest) const {
    return {y_.dtype, y_.groups, y_.pieces(), y_.channels, largest.data(), with_mean_};
  }
  void* scratch_wide() {
    const int64_t count = y_.groups * y_.pieces() * y_.channels;
    return pass_.runtime.scratch<char>(count * size_of(widened(y_.dtype)));
  }

  ProjectedGroups projected(const void* x = nullptr, const void* weight = nullptr) const {
    return {{y_.dtype, y_.groups, y_.size, y_.channels, x}, weight, unit_.weight.columns};
  }
  bool is_projected() const {
#ifdef USE_CUDA
    return !with_mean_ && has_projecting_kernel(projected());
#else
    return false;
#endif
  }
  Array stored(const Array& x, const Array& weight) {
    const Array y = project(pass_, x, weight);
    y_.x = y.data();
    return y;
  }

  Pass& pass_;
  Unit& unit_;
  Unit* before_ = nullptr;
  const bool with_mean_;
  Sizes sizes_;  // of the result
  Groups y_;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
