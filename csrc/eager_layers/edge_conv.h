// EdgeConv. Its weight [D, O] takes [f_j - f_i, f_i], so an edge is D f_j + (O - D) f_i.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct EdgeConv {
  Pass& pass;
  Unit& unit;
  Tensor features, index;
  bool is_deterministic;
  int64_t in, out;

  EdgeConv(Pass& pass, const Tensors& inputs, const std::vector<double>& options)
      : pass(pass),
        unit(pass.units.at(0)),
        features(pass.dense(inputs.at(0))),
        index(inputs.at(1)),
        is_deterministic(options.at(0) != 0),
        in(Matrix(features).columns),
        out(unit.channels()) {
    require(unit.weight.columns == 2 * in, "a weight twice as wide as the features");
  }

  Tensor forward() {
    const Matrix weight(pass.push(pass.empty({2 * out, in})));
    const Matrix difference = unit.weight.column_range(0, in);
    pass.copy(weight.row_range(0, out), difference);
    pass.add(weight.row_range(out, out), unit.weight.column_range(in, in), -1, difference);
    pass.make_copies();

    const Tensor uv = pass.push(project(pass, features, weight));
    const Sizes sizes = {index.size(0), index.size(1), out};
    const Tensor best = pass.push(pass.empty(sizes)), mean = pass.push(pass.empty(sizes));
    const Tensor slot = pass.push(pass.call.empty(sizes, ScalarType::Short));
    const Tensor degree = pass.push(pass.call.empty({sizes[0], sizes[1]}, ScalarType::Int));
    EdgeSteps<DeviceRuntime>::moments(edges(uv), unit.norm.weight, new_moments(pass, unit),
                                      summary(best, slot, mean, degree), pass.call);
    const Tensor result = pass.empty(sizes);
    RowSteps<DeviceRuntime>::apply(rows(best, degree), unit.norm, output(result), pass.call);
    return result;
  }

  Optional backward(const Tensor& grad, bool needs_features) {
    pop_moments(pass, unit);
    const Tensor degree = pass.pop(), slot = pass.pop(), mean = pass.pop(), best = pass.pop();
    const Tensor uv = pass.pop(), weight = pass.pop(), grad_uv = pass.empty(sizes_of(uv));
    RowSteps<DeviceRuntime>::sums(rows(best, degree), unit.norm, grad.const_data_ptr(),
                                  norm_gradients(pass, unit), pass.call);
    EdgeSteps<DeviceRuntime>::backward(edges(uv), summary(best, slot, mean, degree), unit.norm,
                                       grad.const_data_ptr(), batch_sums(pass, unit),
                                       pass.call.sorted_slots(index, is_deterministic).slots,
                                       output(grad_uv), pass.call);
    if (pass.needs_weights) {
      const Matrix both(pass.empty({2 * out, in})), to(pass.gradient(unit.place));
      pass.weight_gradient(both, grad_uv, features);
      pass.add(to.column_range(0, in), both.row_range(0, out), -1, both.row_range(out, out));
      pass.copy(to.column_range(in, in), both.row_range(out, out));
    }
    if (!needs_features) return {};
    const Tensor grad_features = pass.empty(sizes_of(features));
    multiply(grad_uv, weight, grad_features);
    return grad_features;
  }

  Edges edges(const Tensor& uv) {
    return {pass.dtype, index.size(0),       index.size(1),           index.size(2),
            out,        uv.const_data_ptr(), pass.call.indices(index)};
  }
  static EdgeSummary summary(const Tensor& best, const Tensor& slot, const Tensor& mean,
                             const Tensor& degree) {
    return {output(best), output<int16_t>(slot), output(mean), output<int32_t>(degree)};
  }
  Rows rows(const Tensor& best, const Tensor& degree) {
    return {.dtype = pass.dtype,
            .clouds = index.size(0),
            .rows = index.size(1),
            .channels = out,
            .x = best.const_data_ptr(),
            .points = index.size(1),
            .degree = output<int32_t>(degree)};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
