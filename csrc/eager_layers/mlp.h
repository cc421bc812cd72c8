// Units one after another. The last may pool.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct Mlp {
  enum Pool { kNone, kMax, kMaxAndMean };
  Pass& pass;
  Tensor input;
  Pool pool;

  Mlp(Pass& pass, const Tensors& inputs, const std::vector<double>& options)
      : pass(pass), input(inputs.at(0)), pool(Pool(options.at(0))) {}

  Tensor forward() {
    Tensor x = pass.cast(pass.dense(input));
    for (Unit& unit : pass.units) cast_weights(pass, unit);
    pass.make_copies();
    for (size_t i = 0; i < on_rows(); ++i) x = unit_forward(pass, pass.units[i], x);
    return pool == kNone ? x : pooled().forward(x);
  }

  Optional backward(Optional grad, bool needs_input) {
    if (pool != kNone) grad = pooled().backward(*grad, needs_input || on_rows() > 0);
    for (size_t i = on_rows(); i-- > 0;) {
      grad = unit_backward(pass, pass.units[i], *grad, needs_input || i > 0);
    }
    return grad;
  }

  size_t on_rows() const { return pass.units.size() - (pool != kNone); }
  PooledUnit pooled() {
    Sizes leading = sizes_of(input);
    leading.pop_back();
    return {pass, pass.units.back(), leading, pool == kMaxAndMean};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
