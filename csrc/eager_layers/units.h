// Forward and backward through one unit: on rows, or pooled over groups of them.
#pragma once

#include "batch_norm_act/batch_norm_act.h"
#include "eager_layers/pass.h"
#include "eager_layers/unit_gradient.h"
#include "fused_layers/fused_layers.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

using Need = std::optional<Use>;
using Activation = ActivationSteps<DeviceRuntime>;

inline void use_moments(Unit& unit, const Array& moments) {
  const Matrix rows(moments);
  unit.norm.mean = rows.data();
  unit.norm.variance = rows.row_range(kVariance, 1).data();
  unit.norm.count = rows.row_range(kCount, 1).data();
}

// Where a `moments` step is to leave the batch's, which the unit then uses; nowhere in eval mode.
inline Moments new_moments(Pass& pass, Unit& unit) {
  if (!unit.of_batch) return {};
  const Array moments = pass.push(pass.empty_wide({4, unit.channels()}));
  use_moments(unit, moments);
  return {moments.data(), unit.running};
}

inline void pop_moments(Pass& pass, Unit& unit) {
  if (unit.of_batch) use_moments(unit, pass.pop());
}

inline NormSums norm_gradients(Pass& pass, const Unit& unit) {
  const size_t place = unit.place + 1 + unit.bias.has_value();
  return {pass.gradient(place + 1).data(), pass.gradient(place).data()};
}

inline NormSums batch_sums(Pass& pass, const Unit& unit) {
  return unit.of_batch ? norm_gradients(pass, unit) : NormSums{};
}

inline ActivatedRows rows_of(const Array& y, const bool* counted = nullptr) {
  const Matrix rows(y);
  return {rows.dtype(), rows.rows, rows.columns, rows.data(), nullptr, counted, false};
}

inline Array normalize(Pass& pass, Unit& unit, const Array& y, const bool* counted, Use use) {
  const ActivatedRows rows = rows_of(pass.push(y), counted);
  if (unit.of_batch) Activation::moments(rows, new_moments(pass, unit), pass.runtime);
  const Array result = pass.empty(y.sizes, use);
  Activation::apply(rows, unit.norm, result.data(), pass.runtime);
  return result;
}

// The first half of `normalize_backward`, which gives the norm its gradients. Returns y.
inline ActivatedRows sum_for_norm(Pass& pass, Unit& unit, const Array& grad, const bool* counted) {
  pop_moments(pass, unit);
  const ActivatedRows y = rows_of(pass.pop(), counted);
  Activation::sums(y, unit.norm, grad.data(), nullptr, norm_gradients(pass, unit), pass.runtime);
  return y;
}

inline Array gradient_of_y(Pass& pass, Unit& unit, const Array& grad, const ActivatedRows& y) {
  const Array grad_y = pass.empty(grad.sizes);
  Activation::backward(y, unit.norm, grad.data(), batch_sums(pass, unit), grad_y.data(),
                       pass.runtime);
  return grad_y;
}

inline Array normalize_backward(Pass& pass, Unit& unit, const Array& grad, const bool* counted) {
  return gradient_of_y(pass, unit, grad, sum_for_norm(pass, unit, grad, counted));
}

inline void cast_weight(Pass& pass, Unit& unit) { unit.cast_weight = pass.cast(unit.weight.array); }

inline void push_operands(Pass& pass, const Unit& unit, const Array& x) {
  require(Matrix(x).columns == unit.weight.columns, "features as wide as the layer's weight");
  pass.push(x), pass.push(*unit.cast_weight);
}

inline Array project(Pass& pass, const Array& x, const Matrix& weight, const Optional& bias = {},
                     Use use = Use::kInside) {
  const Array y = pass.empty_like(x, weight.rows, use);
  if (bias) {
    pass.project(x, weight, *bias, y);
  } else {
    pass.multiply(x, weight.transposed(), y);
  }
  return y;
}

inline Array linear(Pass& pass, const Unit& unit, const Array& x, Use use = Use::kInside) {
  push_operands(pass, unit, x);
  return project(pass, x, *unit.cast_weight, unit.bias, use);
}

// Here and below, `of_x` is the use of x's gradient, if it has any.
inline Optional linear_backward(Pass& pass, const Unit& unit, const Array& grad, Need of_x) {
  const Array weight = pass.pop(), x = pass.pop();
  const Matrix grad_y(grad);
  pass.weight_gradient(pass.gradient(unit.place), grad_y, x);
  if (unit.bias && pass.needs_weights) {
    Run::sum_columns(grad_y.dtype(), grad_y.rows, grad_y.columns, grad_y.data(),
                     pass.gradient(unit.place + 1, pass.wide).data(), pass.runtime);
  }
  if (!of_x) return {};
  const Array grad_x = pass.empty(x.sizes, *of_x);
  pass.multiply(grad_y, weight, grad_x);
  return grad_x;
}

// What is left of a unit's backward pass once the norm has its gradients, as one kernel. Returns
// the gradient of x, or nothing if there is no such kernel.
inline Optional backward_at_once(Pass& pass, const Unit& unit, Need of_x, const void* grad,
                                 int64_t group_size = 1, const void* best = nullptr,
                                 const int16_t* slot = nullptr) {
#ifdef USE_CUDA
  if (unit.bias || !of_x || !pass.needs_weights) return {};
  const Array weight = pass.pop(), x = pass.pop();
  UnitGradient job = {.dtype = pass.dtype,
                      .rows = Matrix(x).rows,
                      .in = unit.weight.columns,
                      .out = unit.channels(),
                      .group_size = group_size,
                      .x = x.data(),
                      .weight = weight.data(),
                      .norm = unit.norm,
                      .batch_sums = batch_sums(pass, unit),
                      .grad = grad,
                      .best = best,
                      .slot = slot};
  if (has_unit_gradient(job)) {
    const Array grad_x = pass.empty(x.sizes, *of_x);
    job.of_x = grad_x.data(), job.of_weight = pass.gradient(unit.place, pass.wide).data<float>();
    unit_gradient(job, pass.runtime);
    return grad_x;
  }
  pass.push(x), pass.push(weight);
#endif
  return {};
}

inline Array unit_forward(Pass& pass, Unit& unit, const Array& x, Use use) {
  if (unit.dropout > 0) use = Use::kInside;
  Array result = linear(pass, unit, x, unit.has_norm ? Use::kInside : use);
  if (unit.has_norm) result = normalize(pass, unit, result, nullptr, use);
  if (unit.dropout == 0) return result;
  const Tensors dropped = call_torch<2>("aten::native_dropout", "", borrow(result), unit.dropout,
                                        std::optional<bool>(true));
  pass.push(Array::of(dropped[1]));
  return Array::of(dropped[0]);
}

inline Optional unit_backward(Pass& pass, Unit& unit, Array grad, Need of_x) {
  if (unit.dropout > 0) {
    const double scale = 1 / (1 - unit.dropout);
    const Tensor mask = pass.pop().tensor();
    grad = Array::of(call_torch("aten::native_dropout_backward", "", borrow(grad), mask, scale)[0]);
  }
  if (unit.has_norm) {
    const ActivatedRows y = sum_for_norm(pass, unit, grad, nullptr);
    if (Optional grad_x = backward_at_once(pass, unit, of_x, grad.data())) return grad_x;
    grad = gradient_of_y(pass, unit, grad, y);
  }
  return linear_backward(pass, unit, grad, of_x);
}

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
      projected_moments(projected(x.data(), unit_.cast_weight->data()), unit_.norm.weight, moments,
                        best.data(), slot.data<int16_t>(), pass_.runtime);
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
    const Array weight = pass_.pop(), x = pass_.pop();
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
                                         upstream.slot);
      if (grad_x) return grad_x;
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
  const bool with_mean_;
  Sizes sizes_;  // of the result
  Groups y_;
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
