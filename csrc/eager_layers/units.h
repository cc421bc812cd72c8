// Forward and backward through one unit on rows.
#pragma once

#include <numeric>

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

// Leaves y on the tape, and its moments with the unit.
inline Array measure(Pass& pass, Unit& unit, const Array& y, const bool* counted = nullptr) {
  const ActivatedRows rows = rows_of(pass.push(y), counted);
  if (unit.of_batch) Activation::moments(rows, new_moments(pass, unit), pass.runtime);
  return y;
}

inline Array activate(Pass& pass, const Unit& unit, const Array& y, Use use = Use::kInside) {
  const Array result = pass.empty(y.sizes, use);
  Activation::apply(rows_of(y), unit.norm, result.data(), pass.runtime);
  return result;
}

inline Array normalize(Pass& pass, Unit& unit, const Array& y, const bool* counted, Use use) {
  return activate(pass, unit, measure(pass, unit, y, counted), use);
}

// The first half of `normalize_backward`, which gives the norm its gradients. Returns y.
inline ActivatedRows sum_for_norm(Pass& pass, Unit& unit, const Array& grad, const bool* counted) {
  pop_moments(pass, unit);
  const ActivatedRows y = rows_of(pass.pop(), counted);
  if (unit.has_norm_gradients) return y;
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

// `measure(linear(x))`, in one kernel if there is one.
inline Array measured_linear(Pass& pass, Unit& unit, const Array& x) {
#ifdef USE_CUDA
  const int64_t rows = Matrix(x).rows, size = std::gcd<int64_t>(rows, 32);  // any groups will do
  const ProjectedGroups input = {{pass.dtype, rows / size, size, unit.channels(), x.data()},
                                 unit.cast_weight->data(),
                                 unit.weight.columns};
  if (unit.of_batch && !unit.bias && has_projecting_kernel(input)) {
    push_operands(pass, unit, x);
    const Array y = pass.push(pass.empty_like(x, unit.channels()));
    projected_rows(input, new_moments(pass, unit), y.data(), pass.runtime);
    return y;
  }
#endif
  return measure(pass, unit, linear(pass, unit, x));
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
// the gradient of x, or nothing if there is no such kernel. `before` is as in PooledUnit.
inline Optional backward_at_once(Pass& pass, const Unit& unit, Need of_x, const void* grad,
                                 int64_t group_size = 1, const void* best = nullptr,
                                 const int16_t* slot = nullptr, Unit* before = nullptr) {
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
  if (before) job.before = before->norm;
  if (has_unit_gradient(job)) {
    const Array grad_x = pass.empty(x.sizes, *of_x);
    job.of_x = grad_x.data(), job.of_weight = pass.gradient(unit.place, pass.wide).data<float>();
    if (before) {
      job.of_before = norm_gradients(pass, *before);
      before->has_norm_gradients = true;
    }
    unit_gradient(job, pass.runtime);
    return grad_x;
  }
  pass.push(x), pass.push(weight);
#endif
  return {};
}

inline Array unit_forward(Pass& pass, Unit& unit, const Array& x, Use use) {
  if (unit.dropout > 0) use = Use::kInside;
  const Array result = unit.has_norm ? activate(pass, unit, measured_linear(pass, unit, x), use)
                                     : linear(pass, unit, x, use);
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

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
