// SetAbstraction, from its balls on. Its first unit reads gathered rows, its last one pools, and
// one more, the skip, may follow those two or more.
#pragma once

#include <utility>

#include "eager_layers/ball_gradient.h"
#include "eager_layers/pooled_unit.h"
#include "scatter/scatter.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct SetAbstraction {
  using Steps = RowSteps<DeviceRuntime>;
  enum Input { kFeatures, kPoints, kCenters, kFound, kChosen };
  enum Option { kIsDeterministic, kOffsetScale, kHasSkip };

  Pass& pass;
  const Arrays& inputs;  // without balls, each cloud is one group around the origin
  const std::vector<double>& options;
  const bool has_balls, has_skip;
  Unit& first;
  const size_t last;
  const int64_t clouds, points, in;
  const Sizes groups;  // B, M, K
  PooledUnit pooled;

  SetAbstraction(Pass& pass, const std::vector<double>& options)
      : pass(pass),
        inputs(pass.inputs),
        options(options),
        has_balls(inputs.size() > kFound),
        has_skip(options.at(kHasSkip) != 0),
        first(pass.units.at(0)),
        last(pass.units.size() - 1 - has_skip),
        clouds(inputs.at(kPoints).sizes.at(0)),
        points(inputs[kPoints].sizes.at(1)),
        in(inputs[kFeatures].sizes.at(2)),
        groups(has_balls ? inputs[kFound].sizes : Sizes{clouds, 1, points}),
        pooled(pass, pass.units.at(last), groups, false) {
    require(last > 0 && first.weight.columns == 3 + in, "a first weight for offsets and features");
    require(!has_skip || skip().channels() == pass.units[last].channels(),
            "a skip as wide as the last linear map");
    if (last > 1) pooled.offer(pass.units[last - 1]);
  }

  Array forward() {
    const Array offset_weight = pass.push(pass.empty_wide({first.channels(), 3}));
    pass.copy(offset_weight, first.weight.column_range(0, 3)).scale = options[kOffsetScale];
    Optional features, feature_weight, projected, index;
    if (in > 0) {
      features = pass.push(pass.cast(inputs[kFeatures]));
      feature_weight = pass.push(pass.cast(first.weight.column_range(3, in)));
    }
    const Optional shift = move_skip_bias();
    for (size_t i = 1; i < pass.units.size(); ++i) cast_weight(pass, pass.units[i]);
    pass.make_copies();

    if (in > 0) projected = pass.push(project(pass, *features, *feature_weight));
    const Array offsets =
        pass.push(has_balls ? pass.empty_wide({clouds, groups[1], groups[2], 3}) : inputs[kPoints]);
    if (has_balls) {
      index = pass.push(pass.empty(groups, ScalarType::Int));
      Run::fill(balls(), index->data<int32_t>(), offsets.data(), pass.runtime);
    }
    const Rows y = rows(projected, index, offsets, offset_weight);
    if (first.of_batch) Steps::moments(y, new_moments(pass, first), pass.runtime);
    Array hidden = pass.empty({clouds, groups[1], groups[2], first.channels()});
    Steps::apply(y, first.norm, hidden.data(), pass.runtime);
    for (size_t i = 1; i < last; ++i) {
      hidden = measured_linear(pass, pass.units[i], hidden);
      if (i + 1 < last || !pooled.has_taken_over()) hidden = activate(pass, pass.units[i], hidden);
    }
    if (!has_skip) return pooled.forward(hidden);

    const Array own = pass.empty({clouds, groups[1], in});
    Run::take(chosen(), features->data(), own.data(), pass.runtime);
    const Array skipped = linear(pass, skip(), own);
    return pooled.forward(hidden, skipped, skip().norm.slope);
  }

  Optional backward(const Array& grad, bool needs_features) {
    Optional of_own, of_hidden;
    if (has_skip) {
      const Array of_skipped = pass.empty(grad.sizes);
      of_hidden = pooled.backward(grad, Use::kInside, of_skipped, skip().norm.slope);
      if (std::exchange(skip().bias, {})) {
        pass.copy(pass.gradient(skip().place + 1), pass.gradient(last_bias_place()));
      }
      of_own = linear_backward(pass, skip(), of_skipped, needs_features ? Use::kInside : Need());
    } else {
      of_hidden = pooled.backward(grad, Use::kInside);
    }
    for (size_t i = last; --i > 0;)
      of_hidden = unit_backward(pass, pass.units[i], *of_hidden, Use::kInside);

    pop_moments(pass, first);
    Optional features, feature_weight, projected, index;
    if (has_balls) index = pass.pop();
    const Array offsets = pass.pop();
    if (in > 0) projected = pass.pop(), feature_weight = pass.pop(), features = pass.pop();
    const Array offset_weight = pass.pop();
    const Array of_offset_weight = pass.empty_wide({3, first.channels()});
    const Optional of_projected = first_gradient(rows(projected, index, offsets, offset_weight),
                                                 index, *of_hidden, of_offset_weight.data());
    const Matrix of_weight(pass.gradient(first.place));
    pass.copy(of_weight.column_range(0, 3), Matrix(of_offset_weight).transposed()).scale =
        options[kOffsetScale];
    if (in == 0) return {};

    pass.weight_gradient(of_weight.column_range(3, in), *of_projected, *features);
    if (!needs_features) return {};
    const Array of_features = pass.empty(features->sizes, Use::kResult);
    pass.multiply(*of_projected, *feature_weight, of_features);
    if (of_own) Run::add_back(chosen(), of_own->data(), of_features.data(), pass.runtime);
    return of_features;
  }

  // The skip's bias is added where the last norm's is, so that norm can take both, and they have
  // one gradient. That spares the product a slower path, and the gradient a sum. Returns both.
  Optional move_skip_bias() {
    if (!has_skip || !skip().bias) return {};
    const Array bias = *std::exchange(skip().bias, {});
    const Array wide = pass.cast(bias, pass.wide), both = pass.empty_wide({skip().channels()});
    if (bias.type != pass.wide) pass.make_copies();
    pass.add(both, wide, 1, pass.parameters[last_bias_place()]);
    pass.units[last].norm.bias = both.data();
    return both;
  }
  size_t last_bias_place() const { return pass.units[last].place + 2; }

  // Returns that of the projected features, if there are any.
  Optional first_gradient(const Rows& y, const Optional& index, const Array& grad,
                          void* of_offset_weight) {
    const void* upstream = grad.data();
    const NormSums of_norm = norm_gradients(pass, first);
#ifdef USE_CUDA
    if (has_balls && options[kIsDeterministic] == 0 && has_one_pass_gradient(y.dtype, y.channels)) {
      const Optional of_x =
          in > 0 ? Optional(pass.empty({clouds, points, y.channels})) : Optional();
      one_pass_gradient({y, groups[2], first.norm, upstream, of_norm, of_offset_weight,
                         of_x ? of_x->data() : nullptr},
                        pass.runtime);
      return of_x;
    }
#endif
    const Optional of_rows = in > 0 ? Optional(pass.empty(grad.sizes)) : Optional();
    Steps::sums(y, first.norm, upstream, of_norm, pass.runtime);
    Steps::backward(y, first.norm, upstream, batch_sums(pass, first),
                    of_rows ? of_rows->data() : nullptr, of_offset_weight, pass.runtime);
    return of_rows && has_balls ? scattered(*of_rows, *index) : of_rows;
  }

  Array scattered(const Array& values, const Array& index) {
    const Array sums = pass.empty({clouds, points, first.channels()});
    const Scatter scatter = {.dtype = pass.dtype,
                             .clouds = clouds,
                             .points = points,
                             .queries = groups[1] * groups[2],
                             .neighbors = 1,
                             .channels = first.channels(),
                             .values = values.data(),
                             .index = indices_of(index),
                             .sums = sums.data()};
    scatter_neighbors(scatter, pass.sorted_slots(index, options[kIsDeterministic] != 0),
                      pass.runtime);
    return sums;
  }

  Unit& skip() { return pass.units.back(); }
  Balls balls() {
    return {layerzoo::widened(pass.dtype),
            clouds,
            points,
            groups[1],
            groups[2],
            pass.coordinates(inputs[kPoints], {clouds, points, 3}),
            pass.coordinates(inputs[kCenters], {clouds, groups[1], 3}),
            indices_of(inputs[kFound])};
  }
  Chosen chosen() {
    const Indices rows = inputs.size() > kChosen ? indices_of(inputs[kChosen]) : Indices{};
    return {pass.dtype, clouds, points, groups[1], in, rows};
  }
  Rows rows(const Optional& projected, const Optional& index, const Array& offsets,
            const Array& offset_weight) {
    require(offsets.type == pass.wide, "points of float32, or float64 like the weights");
    return {.dtype = pass.dtype,
            .clouds = clouds,
            .rows = groups[1] * groups[2],
            .channels = first.channels(),
            .x = projected ? projected->data() : nullptr,
            .points = projected ? points : 0,
            .index = projected ? indices_of(index) : Indices{},
            .is_gathered = true,
            .offsets = offsets.data(),
            .offset_weight = offset_weight.data()};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
