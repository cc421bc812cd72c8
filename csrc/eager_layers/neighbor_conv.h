// NeighborConv. The filter writes beside the features, into the rows that the second unit mixes.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct NeighborConv {
  Pass& pass;
  Unit &maps, &mix;
  Tensor features, index;
  bool is_deterministic;
  int64_t in, mapped, padded;  // zeros pad the joined rows to whole vectors
  size_t taps_place;           // the slopes follow
  Filter filter;

  NeighborConv(Pass& pass, const Tensors& inputs, const std::vector<double>& options)
      : pass(pass),
        maps(pass.units.at(0)),
        mix(pass.units.at(1)),
        features(inputs.at(0)),
        index(inputs.at(1)),
        is_deterministic(options.at(0) != 0),
        in(features.size(2)),
        mapped(maps.channels()),
        padded(round_up(mapped + in, 8)),
        taps_place(pass.parameters.size() - 2),
        filter{.dtype = pass.dtype,
               .clouds = index.size(0),
               .points = index.size(1),
               .slots = index.size(2),
               .channels = mapped,
               .index = pass.call.indices(index),
               .coordinates =
                   pass.call.input(inputs.at(2), pass.wide, {index.size(0), index.size(1), 3}),
               .result_stride = padded} {
    require(maps.weight.columns == in && mapped % 3 == 0 && mix.weight.columns == mapped + in &&
                pass.parameters[taps_place].numel() == mapped * filter.slots &&
                pass.parameters[taps_place + 1].numel() == mapped * filter.slots,
            "weights that fit each other and the features");
  }

  Tensor forward() {
    const Sizes rows = {filter.clouds, filter.points};
    const Tensor scales = pass.empty_wide(rows), counted = pass.call.empty(rows, ScalarType::Bool);
    Run::measure(filter, output(scales), output<bool>(counted), pass.call);

    const Tensor joined = pass.empty_like(features, padded);
    const Tensor weights = pass.empty_wide({2, filter.slots, mapped});
    const Matrix own = Matrix(joined).column_range(mapped, padded - mapped);
    pass.copy(own.column_range(0, in), pass.dense(features)).counted = output<bool>(counted);
    pass.clear(own.column_range(in, own.columns - in));
    const Tensor map_weight = widened(maps.weight, own.columns);
    const Tensor mix_weight = widened(mix.weight, padded);
    for (int i = 0; i < 2; ++i) {
      const Matrix given(pass.parameters[taps_place + i], filter.slots);
      pass.copy(half_of(weights, i), given.transposed()).scale = 1.0 / filter.slots;
    }
    pass.make_copies();

    const Tensor y = pass.empty_like(features, mapped);
    multiply(own, Matrix(map_weight).transposed(), y);
    const Tensor activated = normalize(pass, maps, y, output<bool>(counted));
    Run::filter(filter_of(activated, scales, weights), output(joined), pass.call);
    const Tensor result =
        normalize(pass, mix, project(pass, joined, mix_weight), output<bool>(counted));
    for (const Tensor& kept :
         {joined, activated, weights, map_weight, mix_weight, scales, counted}) {
      pass.push(kept);
    }
    return result;
  }

  Optional backward(const Tensor& grad, bool needs_features) {
    const Tensor counted = pass.pop(), scales = pass.pop(), mix_weight = pass.pop();
    const Tensor map_weight = pass.pop(), weights = pass.pop(), activated = pass.pop();
    const Matrix joined(pass.pop());
    const Matrix own = joined.column_range(mapped, padded - mapped);

    const Tensor of_mixed = normalize_backward(pass, mix, grad, output<bool>(counted));
    const Matrix of_joined(pass.empty_like(features, padded));
    pass.weight_gradient(pass.gradient(mix.place), of_mixed, joined);
    multiply(of_mixed, mix_weight, of_joined);

    const Tensor of_activated = pass.empty(sizes_of(activated));
    const Tensor of_weights = pass.empty_wide(sizes_of(weights));
    Run::filter_gradients(filter_of(activated, scales, weights), of_joined.data(),
                          pass.call.sorted_slots(index, is_deterministic).slots,
                          output(of_activated), output(of_weights), pass.call);
    for (int i = 0; i < 2; ++i) {
      const Matrix to(pass.gradient(taps_place + i), filter.slots);
      pass.copy(to, half_of(of_weights, i).transposed()).scale = 1.0 / filter.slots;
    }

    const Tensor of_maps = normalize_backward(pass, maps, of_activated, output<bool>(counted));
    pass.weight_gradient(pass.gradient(maps.place), of_maps, own);
    if (!needs_features) return {};
    const Matrix through_maps(pass.empty_like(features, own.columns));
    multiply(of_maps, map_weight, through_maps);
    const Tensor of_features = pass.call.empty(sizes_of(features), features.scalar_type());
    pass.add(of_features, through_maps.column_range(0, in), 1, of_joined.column_range(mapped, in));
    return of_features;
  }

  Tensor widened(const Matrix& weight, int64_t columns) {
    const Matrix wider(pass.empty({weight.rows, columns}));
    pass.copy(wider.column_range(0, weight.columns), weight);
    pass.clear(wider.column_range(weight.columns, columns - weight.columns));
    return wider.owner;
  }
  Matrix half_of(const Tensor& weights, int number) const {
    return Matrix(weights).row_range(number * filter.slots, filter.slots);
  }
  Filter filter_of(const Tensor& activated, const Tensor& scales, const Tensor& weights) const {
    Filter whole = filter;
    whole.maps = activated.const_data_ptr(), whole.scales = scales.const_data_ptr();
    whole.taps = half_of(weights, 0).data(), whole.slopes = half_of(weights, 1).data();
    return whole;
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
