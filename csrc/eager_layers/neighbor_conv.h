// NeighborConv. The filter writes beside the features, into the rows that the second unit mixes.
#pragma once

#include "eager_layers/units.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct NeighborConv {
  Pass& pass;
  Unit &maps, &mix;
  Array features, index;
  bool is_deterministic;
  int64_t in, mapped, padded;  // zeros pad the joined rows to whole vectors
  size_t taps_place;           // the slopes follow
  Filter filter;

  NeighborConv(Pass& pass, const std::vector<double>& options)
      : pass(pass),
        maps(pass.units.at(0)),
        mix(pass.units.at(1)),
        features(pass.inputs.at(0)),
        index(pass.inputs.at(1)),
        is_deterministic(options.at(0) != 0),
        in(features.sizes.at(2)),
        mapped(maps.channels()),
        padded(round_up(mapped + in, 8)),
        taps_place(pass.parameters.size() - 2),
        filter{.dtype = pass.dtype,
               .clouds = index.sizes.at(0),
               .points = index.sizes.at(1),
               .slots = index.sizes.at(2),
               .channels = mapped,
               .index = indices_of(index),
               .coordinates =
                   pass.coordinates(pass.inputs.at(2), {index.sizes.at(0), index.sizes.at(1), 3}),
               .result_stride = padded} {
    require(maps.weight.columns == in && mapped % 3 == 0 && mix.weight.columns == mapped + in &&
                pass.parameters[taps_place].count() == mapped * filter.slots &&
                pass.parameters[taps_place + 1].count() == mapped * filter.slots,
            "weights that fit each other and the features");
  }

  Array forward() {
    const Sizes rows = {filter.clouds, filter.points};
    const Array scales = pass.empty_wide(rows), counted = pass.empty(rows, ScalarType::Bool);
    Run::measure(filter, scales.data(), counted.data<bool>(), pass.runtime);

    const Array joined = pass.empty_like(features, padded);
    const Array weights = pass.empty_wide({2, filter.slots, mapped});
    const Matrix own = Matrix(joined).column_range(mapped, padded - mapped);
    pass.copy(own.column_range(0, in), features).counted = counted.data<bool>();
    pass.clear(own.column_range(in, own.columns - in));
    const Array map_weight = widened(maps.weight, own.columns);
    const Array mix_weight = widened(mix.weight, padded);
    for (int i = 0; i < 2; ++i) {
      const Matrix given(pass.parameters[taps_place + i], filter.slots);
      pass.copy(half_of(weights, i), given.transposed()).scale = 1.0 / filter.slots;
    }
    pass.make_copies();

    const Array y = pass.empty_like(features, mapped);
    pass.multiply(own, Matrix(map_weight).transposed(), y);
    const Array activated = normalize(pass, maps, y, counted.data<bool>(), Use::kInside);
    Run::filter(filter_of(activated, scales, weights), joined.data(), pass.runtime);
    const Array result =
        normalize(pass, mix, project(pass, joined, mix_weight), counted.data<bool>(), Use::kResult);
    for (const Array& kept :
         {joined, activated, weights, map_weight, mix_weight, scales, counted}) {
      pass.push(kept);
    }
    return result;
  }

  Optional backward(const Array& grad, bool needs_features) {
    const Array counted = pass.pop(), scales = pass.pop(), mix_weight = pass.pop();
    const Array map_weight = pass.pop(), weights = pass.pop(), activated = pass.pop();
    const Matrix joined(pass.pop());
    const Matrix own = joined.column_range(mapped, padded - mapped);

    const Array of_mixed = normalize_backward(pass, mix, grad, counted.data<bool>());
    const Matrix of_joined(pass.empty_like(features, padded));
    pass.weight_gradient(pass.gradient(mix.place), of_mixed, joined);
    pass.multiply(of_mixed, mix_weight, of_joined);

    const Array of_activated = pass.empty(activated.sizes);
    const Array of_weights = pass.empty_wide(weights.sizes);
    Run::filter_gradients(filter_of(activated, scales, weights), of_joined.data(),
                          pass.sorted_slots(index, is_deterministic).slots, of_activated.data(),
                          of_weights.data(), pass.runtime);
    for (int i = 0; i < 2; ++i) {
      const Matrix to(pass.gradient(taps_place + i), filter.slots);
      pass.copy(to, half_of(of_weights, i).transposed()).scale = 1.0 / filter.slots;
    }

    const Array of_maps = normalize_backward(pass, maps, of_activated, counted.data<bool>());
    pass.weight_gradient(pass.gradient(maps.place), of_maps, own);
    if (!needs_features) return {};
    const Matrix through_maps(pass.empty_like(features, own.columns));
    pass.multiply(of_maps, map_weight, through_maps);
    const Array of_features = pass.empty(features.sizes, features.type, Use::kResult);
    pass.add(of_features, through_maps.column_range(0, in), 1, of_joined.column_range(mapped, in));
    return of_features;
  }

  Array widened(const Matrix& weight, int64_t columns) {
    const Matrix wider(pass.empty({weight.rows, columns}));
    pass.copy(wider.column_range(0, weight.columns), weight);
    pass.clear(wider.column_range(weight.columns, columns - weight.columns));
    return wider.array;
  }
  Matrix half_of(const Array& weights, int number) const {
    return Matrix(weights).row_range(number * filter.slots, filter.slots);
  }
  Filter filter_of(const Array& activated, const Array& scales, const Array& weights) const {
    Filter whole = filter;
    whole.maps = activated.data(), whole.scales = scales.data();
    whole.taps = half_of(weights, 0).data(), whole.slopes = half_of(weights, 1).data();
    return whole;
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
