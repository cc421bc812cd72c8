// EdgeConv. Its weight [D, O] takes [f_j - f_i, f_i], so an edge is D f_j + (O - D) f_i.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct EdgeConv {
  Pass& pass;
  Unit& unit;
  Array features, index;
  bool is_deterministic;
  int64_t in, out;

  EdgeConv(Pass& pass, const std::vector<double>& options)
      : pass(pass),
        unit(pass.units.at(0)),
        features(pass.inputs.at(0)),
        index(pass.inputs.at(1)),
        is_deterministic(options.at(0) != 0),
        in(Matrix(features).columns),
        out(unit.channels()) {
    require(unit.weight.columns == 2 * in, "a weight twice as wide as the features");
  }

  Array forward() {
    const Matrix weight(pass.push(pass.empty({2 * out, in})));
    const Matrix difference = unit.weight.column_range(0, in);
    pass.copy(weight.row_range(0, out), difference);
    pass.add(weight.row_range(out, out), unit.weight.column_range(in, in), -1, difference);
    pass.make_copies();

    const Array uv = pass.push(project(pass, features, weight));
    const Sizes sizes = {index.sizes.at(0), index.sizes.at(1), out};
    const Array best = pass.push(pass.empty(sizes)), mean = pass.push(pass.empty(sizes));
    const Array slot = pass.push(pass.empty(sizes, ScalarType::Short));
    const Array degree = pass.push(pass.empty({sizes[0], sizes[1]}, ScalarType::Int));
    EdgeSteps<DeviceRuntime>::moments(edges(uv), unit.norm.weight, new_moments(pass, unit),
                                      summary(best, slot, mean, degree), pass.runtime);
    const Array result = pass.empty(sizes, Use::kResult);
    RowSteps<DeviceRuntime>::apply(rows(best, degree), unit.norm, result.data(), pass.runtime);
    return result;
  }

  Optional backward(const Array& grad, bool needs_features) {
    pop_moments(pass, unit);
    const Array degree = pass.pop(), slot = pass.pop(), mean = pass.pop(), best = pass.pop();
    const Array uv = pass.pop(), weight = pass.pop(), grad_uv = pass.empty(uv.sizes);
    RowSteps<DeviceRuntime>::sums(rows(best, degree), unit.norm, grad.data(),
                                  norm_gradients(pass, unit), pass.runtime);
    EdgeSteps<DeviceRuntime>::backward(edges(uv), summary(best, slot, mean, degree), unit.norm,
                                       grad.data(), batch_sums(pass, unit),
                                       pass.sorted_slots(index, is_deterministic).slots,
                                       grad_uv.data(), pass.runtime);
    if (pass.needs_weights) {
      const Matrix both(pass.empty({2 * out, in})), to(pass.gradient(unit.place));
      pass.weight_gradient(both, grad_uv, features);
      pass.add(to.column_range(0, in), both.row_range(0, out), -1, both.row_range(out, out));
      pass.copy(to.column_range(in, in), both.row_range(out, out));
    }
    if (!needs_features) return {};
    const Array grad_features = pass.empty(features.sizes, Use::kResult);
    pass.multiply(grad_uv, weight, grad_features);
    return grad_features;
  }

  Edges edges(const Array& uv) {
    return {pass.dtype, index.sizes.at(0), index.sizes.at(1), index.sizes.at(2),
            out,        uv.data(),         indices_of(index)};
  }
  static EdgeSummary summary(const Array& best, const Array& slot, const Array& mean,
                             const Array& degree) {
    return {best.data(), slot.data<int16_t>(), mean.data(), degree.data<int32_t>()};
  }
  Rows rows(const Array& best, const Array& degree) {
    return {.dtype = pass.dtype,
            .clouds = index.sizes.at(0),
            .rows = index.sizes.at(1),
            .channels = out,
            .x = best.data(),
            .points = index.sizes.at(1),
            .degree = degree.data<int32_t>()};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
