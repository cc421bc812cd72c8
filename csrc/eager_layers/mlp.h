// Units one after another. The last may pool.
#pragma once

#include "eager_layers/pooled_unit.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct Mlp {
  enum Pool { kNone, kMax, kMaxAndMean };
  Pass& pass;
  Array input;
  Pool pool;

  Mlp(Pass& pass, const std::vector<double>& options)
      : pass(pass), input(pass.inputs.at(0)), pool(Pool(options.at(0))) {}

  Array forward() {
    Array x = pass.cast(input);
    for (Unit& unit : pass.units) cast_weight(pass, unit);
    pass.make_copies();
    for (size_t i = 0; i < on_rows(); ++i) {
      const Use use = i + 1 == pass.units.size() ? Use::kResult : Use::kInside;
      x = unit_forward(pass, pass.units[i], x, use);
    }
    return pool == kNone ? x : pooled().forward(x);
  }

  Optional backward(Optional grad, bool needs_input) {
    const auto need_before = [&](size_t unit) {
      return unit > 0 ? Use::kInside : needs_input ? Use::kResult : Need();
    };
    if (pool != kNone) grad = pooled().backward(*grad, need_before(on_rows()));
    for (size_t i = on_rows(); i-- > 0;) {
      grad = unit_backward(pass, pass.units[i], *grad, need_before(i));
    }
    return grad;
  }

  size_t on_rows() const { return pass.units.size() - (pool != kNone); }
  PooledUnit pooled() {
    Sizes leading = input.sizes;
    leading.pop_back();
    return {pass, pass.units.back(), leading, pool == kMaxAndMean};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
