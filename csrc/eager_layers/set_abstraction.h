// SetAbstraction, from its balls on. Its first unit reads gathered rows, its last one pools, and
// one more, the skip, may follow those two or more.
#pragma once

#include <utility>

#include "eager_layers/ball_gradient.h"
#include "eager_layers/units.h"
#include "scatter/scatter.h"

namespace layerzoo::eager_layers {
inline namespace LZ_DEVICE {

struct SetAbstraction {
  using Steps = RowSteps<DeviceRuntime>;
  enum Input { kFeatures, kPoints, kCenters, kFound, kChosen };
  enum Option { kIsDeterministic, kOffsetScale, kHasSkip };

  Pass& pass;
  const Tensors& inputs;  // without balls, each cloud is one group around the origin
  const std::vector<double>& options;
  const bool has_balls, has_skip;
  Unit& first;
  const size_t last;
  const int64_t clouds, points, in;
  const Sizes groups;  // B, M, K

  SetAbstraction(Pass& pass, const Tensors& inputs, const std::vector<double>& options)
      : pass(pass),
        inputs(inputs),
        options(options),
        has_balls(inputs.size() > kFound),
        has_skip(options.at(kHasSkip) != 0),
        first(pass.units.at(0)),
        last(pass.units.size() - 1 - has_skip),
        clouds(inputs.at(kPoints).size(0)),
        points(inputs[kPoints].size(1)),
        in(inputs[kFeatures].size(2)),
        groups(has_balls ? sizes_of(inputs[kFound]) : Sizes{clouds, 1, points}) {
    require(last > 0 && first.weight.columns == 3 + in, "a first weight for offsets and features");
    require(!has_skip || skip().channels() == pass.units[last].channels(),
            "a skip as wide as the last linear map");
  }

  Tensor forward() {
    const Tensor offset_weight = pass.push(pass.empty_wide({first.channels(), 3}));
    pass.copy(offset_weight, first.weight.column_range(0, 3)).scale = options[kOffsetScale];
    Optional features, feature_weight, projected, index;
    if (in > 0) {
      features = pass.push(pass.cast(pass.dense(inputs[kFeatures])));
      feature_weight = pass.push(pass.cast(first.weight.column_range(3, in)));
    }
    const Optional shift = move_skip_bias();
    for (size_t i = 1; i < pass.units.size(); ++i) cast_weights(pass, pass.units[i]);
    pass.make_copies();

    if (in > 0) projected = pass.push(project(pass, *features, *feature_weight));
    const Tensor offsets = pass.push(has_balls ? pass.empty_wide({clouds, groups[1], groups[2], 3})
                                               : pass.dense(inputs[kPoints]));
    if (has_balls) {
      index = pass.push(pass.call.empty(groups, ScalarType::Int));
      Run::fill(balls(), output<int32_t>(*index), output(offsets), pass.call);
    }
    const Rows y = rows(projected, index, offsets, offset_weight);
    if (first.of_batch) Steps::moments(y, new_moments(pass, first), pass.call);
    Tensor hidden = pass.empty({clouds, groups[1], groups[2], first.channels()});
    Steps::apply(y, first.norm, output(hidden), pass.call);
    for (size_t i = 1; i < last; ++i) hidden = unit_forward(pass, pass.units[i], hidden);
    if (!has_skip) return pooled().forward(hidden);

    const Tensor own = pass.empty({clouds, groups[1], in});
    Run::take(chosen(), features->const_data_ptr(), output(own), pass.call);
    const Tensor skipped = linear(pass, skip(), own);
    return pooled().forward(hidden, skipped, skip().norm.slope);
  }

  Optional backward(const Tensor& grad, bool needs_features) {
    Optional of_own, of_hidden;
    if (has_skip) {
      const Tensor of_skipped = pass.empty(sizes_of(grad));
      of_hidden = pooled().backward(grad, true, of_skipped, skip().norm.slope);
      if (std::exchange(skip().bias, {})) {
        pass.copy(pass.gradient(skip().place + 1), pass.gradient(last_bias_place()));
      }
      of_own = linear_backward(pass, skip(), of_skipped, needs_features);
    } else {
      of_hidden = pooled().backward(grad, true);
    }
    for (size_t i = last; --i > 0;)
      of_hidden = unit_backward(pass, pass.units[i], *of_hidden, true);

    pop_moments(pass, first);
    Optional features, feature_weight, projected, index;
    if (has_balls) index = pass.pop();
    const Tensor offsets = pass.pop();
    if (in > 0) projected = pass.pop(), feature_weight = pass.pop(), features = pass.pop();
    const Tensor offset_weight = pass.pop();
    const Tensor of_offset_weight = pass.empty_wide({3, first.channels()});
    const Optional of_projected = first_gradient(rows(projected, index, offsets, offset_weight),
                                                 index, *of_hidden, output(of_offset_weight));
    const Matrix of_weight(pass.gradient(first.place));
    pass.copy(of_weight.column_range(0, 3), Matrix(of_offset_weight).transposed()).scale =
        options[kOffsetScale];
    if (in == 0) return {};

    pass.weight_gradient(of_weight.column_range(3, in), *of_projected, *features);
    if (!needs_features) return {};
    const Tensor of_features = pass.empty(sizes_of(*features));
    multiply(*of_projected, *feature_weight, of_features);
    if (of_own) Run::add_back(chosen(), of_own->const_data_ptr(), output(of_features), pass.call);
    return of_features;
  }

  // The skip's bias is added where the last norm's is, so that norm can take both, and they have
  // one gradient. That spares the product a slower path, and the gradient a sum. Returns both.
  Optional move_skip_bias() {
    if (!has_skip || !skip().bias) return {};
    const Tensor bias = *std::exchange(skip().bias, {});
    const Tensor wide = pass.cast(bias, pass.wide), both = pass.empty_wide({skip().channels()});
    if (bias.scalar_type() != pass.wide) pass.make_copies();
    pass.add(both, wide, 1, pass.parameters[last_bias_place()]);
    pass.units[last].norm.bias = both.const_data_ptr();
    return both;
  }
  size_t last_bias_place() const { return pass.units[last].place + 2; }

  // Returns that of the projected features, if there are any.
  Optional first_gradient(const Rows& y, const Optional& index, const Tensor& grad,
                          void* of_offset_weight) {
    const void* upstream = grad.const_data_ptr();
    const NormSums of_norm = norm_gradients(pass, first);
#ifdef USE_CUDA
    if (has_balls && options[kIsDeterministic] == 0 && has_one_pass_gradient(y.dtype, y.channels)) {
      const Optional of_x =
          in > 0 ? Optional(pass.empty({clouds, points, y.channels})) : Optional();
      one_pass_gradient({y, groups[2], first.norm, upstream, of_norm, of_offset_weight,
                         of_x ? output(*of_x) : nullptr},
                        pass.call);
      return of_x;
    }
#endif
    const Optional of_rows = in > 0 ? Optional(pass.empty(sizes_of(grad))) : Optional();
    Steps::sums(y, first.norm, upstream, of_norm, pass.call);
    Steps::backward(y, first.norm, upstream, batch_sums(pass, first),
                    of_rows ? output(*of_rows) : nullptr, of_offset_weight, pass.call);
    return of_rows && has_balls ? scattered(*of_rows, *index) : of_rows;
  }

  Tensor scattered(const Tensor& values, const Tensor& index) {
    const Tensor sums = pass.empty({clouds, points, first.channels()});
    const Scatter scatter = {.dtype = pass.dtype,
                             .clouds = clouds,
                             .points = points,
                             .queries = groups[1] * groups[2],
                             .neighbors = 1,
                             .channels = first.channels(),
                             .values = values.const_data_ptr(),
                             .index = pass.call.indices(index),
                             .sums = output(sums)};
    scatter_neighbors(scatter, pass.call.sorted_slots(index, options[kIsDeterministic] != 0),
                      pass.call);
    return sums;
  }

  Unit& skip() { return pass.units.back(); }
  PooledUnit pooled() { return {pass, pass.units[last], groups, false}; }
  Balls balls() {
    return {layerzoo::widened(pass.dtype),
            clouds,
            points,
            groups[1],
            groups[2],
            pass.call.input(inputs[kPoints], pass.wide, {clouds, points, 3}),
            pass.call.input(inputs[kCenters], pass.wide, {clouds, groups[1], 3}),
            pass.call.indices(inputs[kFound])};
  }
  Chosen chosen() {
    const Indices rows = inputs.size() > kChosen ? pass.call.indices(inputs[kChosen]) : Indices{};
    return {pass.dtype, clouds, points, groups[1], in, rows};
  }
  Rows rows(const Optional& projected, const Optional& index, const Tensor& offsets,
            const Tensor& offset_weight) {
    require(offsets.scalar_type() == pass.wide, "points of float32, or float64 like the weights");
    return {.dtype = pass.dtype,
            .clouds = clouds,
            .rows = groups[1] * groups[2],
            .channels = first.channels(),
            .x = projected ? projected->const_data_ptr() : nullptr,
            .points = projected ? points : 0,
            .index = projected ? pass.call.indices(index) : Indices{},
            .is_gathered = true,
            .offsets = offsets.const_data_ptr(),
            .offset_weight = offset_weight.const_data_ptr()};
  }
};

}  // namespace LZ_DEVICE
}  // namespace layerzoo::eager_layers
