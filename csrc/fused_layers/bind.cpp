#include "fused_layers/fused_layers.h"
#include "norm_steps/arguments.h"

namespace layerzoo::batch_norm {
namespace {

using Pair = std::tuple<Tensor, Tensor>;

int64_t channels_of(const Tensor& x) {
  require(x.dim() == 3, "values of three dimensions");
  return x.size(2);
}

class Arguments : public NormArguments {
 public:
  using NormArguments::NormArguments;
  explicit Arguments(const Tensor& x) : NormArguments(x, channels_of(x)) {}

  Rows stored_rows(const Tensor& x, const Optional& degree = {}) {
    require(x.dim() == 3, "values of three dimensions");
    const int64_t clouds = x.size(0), rows = x.size(1);
    return {.dtype = dtype_of(x),
            .clouds = clouds,
            .rows = rows,
            .channels = channels,
            .x = input(x, type, {clouds, rows, channels}),
            .points = rows,
            .degree = call.input<int32_t>(degree, ScalarType::Int, {clouds, rows})};
  }

  Rows rows(const Tensor& x, const Optional& index, const Optional& offsets,
            const Optional& offset_weight) {
    Rows y = stored_rows(x);
    require(offsets ? offsets->dim() == 3 && offset_weight : !index,
            "offsets of shape (B, E, 3) and their weight, or no index");
    if (!offsets) return y;
    y.rows = offsets->size(1);
    require(index ? sizes_of(*index) == Sizes{y.clouds, y.rows} : !y.points || y.points == y.rows,
            "an index, or a row of x, for each offset");
    y.index = call.indices(index);
    y.is_gathered = true;
    y.offsets = call.input(offsets, wide, {y.clouds, y.rows, 3});
    y.offset_weight = call.input(offset_weight, wide, {channels, 3});
    return y;
  }

  const void* like(const Rows& y, const Tensor& tensor) {
    return input(tensor, type, {y.clouds, y.rows, channels});
  }

  // Without a projection, x is y.
  ProjectedGroups groups(const Tensor& x, const Optional& projection = {}) {
    const int64_t in_channels = projection ? channels_of(x) : channels;
    require(x.dim() == 3 && x.size(1) > 0, "groups that are not empty");
    const void* values = input(x, type, {x.size(0), x.size(1), in_channels});
    return {{dtype_of(x), x.size(0), x.size(1), channels, values},
            input(projection, type, {channels, in_channels}),
            in_channels};
  }

  // For steps that have no kernel to make y as they go.
  Groups stored_groups(const Tensor& x, const Optional& projection = {}) {
    if (!projection) return groups(x).y;
    const Tensor y = keep(torch::stable::matmul(x, torch::stable::transpose(*projection, 0, 1)));
    return groups(y).y;
  }

  PooledGradient pooled(const Groups& y, const Tensor& of_max, const Optional& of_mean,
                        const Tensor& slot) {
    const Sizes sizes = {y.groups, y.pieces(), channels};
    return {input(of_max, type, sizes), input<int16_t>(slot, ScalarType::Short, sizes),
            input(of_mean, wide, sizes)};
  }

  Edges edges(const Tensor& uv, const Tensor& index) {
    const int64_t clouds = uv.size(0), points = uv.size(1);
    require(index.dim() == 3 && index.size(0) == clouds && index.size(1) == points,
            "an index of shape (B, N, K)");
    require(index.size(2) > 0 && index.size(2) <= INT16_MAX && points <= INT32_MAX,
            "1 to 32767 slots, and fewer than 2^31 points a cloud");
    const void* values = input(uv, type, {clouds, points, 2 * channels});
    return {dtype_of(uv), clouds, points, index.size(2), channels, values, call.indices(index)};
  }
};

Tensor apply(Arguments& with, const Rows& y, const Norm& norm) {
  Tensor result = with.call.empty({y.clouds, y.rows, y.channels}, with.type);
  RowSteps<DeviceRuntime>::apply(y, norm, output(result), with.call);
  return result;
}

Tensor sums_of(Arguments& with, const Rows& y, const Norm& norm, const Tensor& grad) {
  Tensor sums = with.per_channel(2);
  RowSteps<DeviceRuntime>::sums(y, norm, with.like(y, grad), with.rows_of(output(sums)), with.call);
  return sums;
}

Tensor rows_moments(Tensor x, Optional index, Optional offsets, Optional offset_weight) {
  Arguments with(x);
  Tensor moments = with.per_channel(4);
  RowSteps<DeviceRuntime>::moments(with.rows(x, index, offsets, offset_weight), {output(moments)},
                                   with.call);
  return moments;
}

Tensor rows_apply(Tensor x, Optional index, Optional offsets, Optional offset_weight,
                  Tensor moments, Tensor weight, Tensor bias, double eps, double slope,
                  std::string) {
  Arguments with(x);
  return apply(with, with.rows(x, index, offsets, offset_weight),
               with.norm(moments, weight, bias, eps, slope));
}

Tensor rows_sums(Tensor grad, Tensor x, Optional index, Optional offsets, Optional offset_weight,
                 Tensor moments, Tensor weight, Tensor bias, double eps, double slope) {
  Arguments with(x);
  return sums_of(with, with.rows(x, index, offsets, offset_weight),
                 with.norm(moments, weight, bias, eps, slope), grad);
}

Pair rows_backward(Tensor grad, Optional sums, bool keep_rows, Tensor x, Optional index,
                   Optional offsets, Optional offset_weight, Tensor moments, Tensor weight,
                   Tensor bias, double eps, double slope) {
  Arguments with(x);
  const Rows y = with.rows(x, index, offsets, offset_weight);
  Tensor grad_y = with.call.empty({y.clouds, keep_rows ? y.rows : 0, y.channels}, with.type);
  Tensor grad_offset_weight = with.per_channel(offsets ? 3 : 0);
  const Norm norm = with.norm(moments, weight, bias, eps, slope);
  RowSteps<DeviceRuntime>::backward(y, norm, with.like(y, grad), with.sums(sums, norm),
                                    keep_rows ? output(grad_y) : nullptr,
                                    output(grad_offset_weight), with.call);
  return {grad_y, grad_offset_weight};
}

std::tuple<Tensor, Tensor, Tensor> pool_moments(Tensor x, Optional projection, Tensor weight) {
  Arguments with(x, weight.numel());
  const ProjectedGroups input = with.groups(x, projection);
  const Sizes pooled = {input.y.groups, input.y.pieces(), with.channels};
  Tensor moments = with.per_channel(4), best = with.call.empty(pooled, with.type);
  Tensor slot = with.call.empty(pooled, ScalarType::Short);
  auto* slots = output<int16_t>(slot);
#ifdef USE_CUDA
  if (projection && has_projecting_kernel(input)) {
    projected_moments(input, with.vector(weight), {output(moments)}, output(best), slots,
                      with.call);
    return {moments, best, slot};
  }
#endif
  PoolSteps<DeviceRuntime>::moments(with.stored_groups(x, projection), with.vector(weight),
                                    {output(moments)}, output(best), slots, with.call);
  return {moments, best, slot};
}

Pair pool_apply(Tensor x, Optional projection, Tensor best, Tensor, bool with_mean, Tensor moments,
                Tensor weight, Tensor bias, double eps, double slope, std::string) {
  Arguments with(best);
  const Norm norm = with.norm(moments, weight, bias, eps, slope);
  Tensor largest = apply(with, with.stored_rows(best), norm);
  if (!with_mean) return {largest, with.call.empty({best.size(0), 0, with.channels}, with.wide)};
  const Groups y = with.stored_groups(x, projection);
  Tensor mean = with.call.empty({y.groups, y.pieces(), y.channels}, with.wide);
  PoolSteps<DeviceRuntime>::mean(y, norm, output(mean), with.call);
  return {largest, mean};
}

Tensor pool_sums(Tensor grad_max, Optional grad_mean, Tensor x, Optional projection, Tensor best,
                 Tensor slot, Tensor moments, Tensor weight, Tensor bias, double eps,
                 double slope) {
  Arguments with(best);
  const Norm norm = with.norm(moments, weight, bias, eps, slope);
  // Only a mean sends gradient to rows other than the best.
  if (!grad_mean) return sums_of(with, with.stored_rows(best), norm, grad_max);
  const Groups y = with.stored_groups(x, projection);
  Tensor sums = with.per_channel(2);
  PoolSteps<DeviceRuntime>::sums(y, norm, with.pooled(y, grad_max, grad_mean, slot),
                                 with.rows_of(output(sums)), with.call);
  return sums;
}

Tensor pool_backward(Tensor grad_max, Optional grad_mean, Optional sums, Tensor x,
                     Optional projection, Tensor best, Tensor slot, Tensor moments, Tensor weight,
                     Tensor bias, double eps, double slope) {
  Arguments with(best);
  const ProjectedGroups input = with.groups(x, projection);
  const Norm norm = with.norm(moments, weight, bias, eps, slope);
  const PooledGradient grad = with.pooled(input.y, grad_max, grad_mean, slot);
  Tensor grad_y = with.call.empty({input.y.groups, input.y.size, with.channels}, with.type);
#ifdef USE_CUDA
  if (projection && !grad_mean && has_projecting_kernel(input)) {
    projected_backward(input, norm, grad, with.input(best, with.type, sizes_of(grad_max)),
                       with.sums(sums, norm), output(grad_y), with.call);
    return grad_y;
  }
#endif
  PoolSteps<DeviceRuntime>::backward(with.stored_groups(x, projection), norm, grad,
                                     with.sums(sums, norm), output(grad_y), with.call);
  return grad_y;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> edge_moments(Tensor uv, Tensor index,
                                                                Tensor weight) {
  Arguments with(uv, channels_of(uv) / 2);
  const Edges y = with.edges(uv, index);
  const Sizes pooled = {y.clouds, y.points, y.channels};
  Tensor moments = with.per_channel(4), slot = with.call.empty(pooled, ScalarType::Short);
  Tensor best = with.call.empty(pooled, with.type), mean = with.call.empty(pooled, with.type);
  Tensor degree = with.call.empty({y.clouds, y.points}, ScalarType::Int);
  const EdgeSummary summary = {output(best), output<int16_t>(slot), output(mean),
                               output<int32_t>(degree)};
  EdgeSteps<DeviceRuntime>::moments(y, with.vector(weight), {output(moments)}, summary, with.call);
  return {moments, best, slot, mean, degree};
}

Tensor edge_apply(Tensor, Tensor, Tensor best, Tensor, Tensor, Tensor degree, Tensor moments,
                  Tensor weight, Tensor bias, double eps, double slope, std::string) {
  Arguments with(best);
  return apply(with, with.stored_rows(best, degree), with.norm(moments, weight, bias, eps, slope));
}

Tensor edge_sums(Tensor grad, Tensor, Tensor best, Tensor degree, Tensor moments, Tensor weight,
                 Tensor bias, double eps, double slope) {
  Arguments with(best);
  return sums_of(with, with.stored_rows(best, degree), with.norm(moments, weight, bias, eps, slope),
                 grad);
}

Tensor edge_backward(Tensor grad, Optional sums, Tensor uv, Tensor index, Tensor best, Tensor slot,
                     Tensor mean, Tensor degree, bool deterministic, Tensor moments, Tensor weight,
                     Tensor bias, double eps, double slope) {
  Arguments with(uv, channels_of(uv) / 2);
  const Edges y = with.edges(uv, index);
  const Sizes pooled = {y.clouds, y.points, y.channels};
  const EdgeSummary summary = {
      const_cast<void*>(with.input(best, with.type, pooled)),
      const_cast<int16_t*>(with.input<int16_t>(slot, ScalarType::Short, pooled)),
      const_cast<void*>(with.input(mean, with.type, pooled)),
      const_cast<int32_t*>(with.input<int32_t>(degree, ScalarType::Int, {y.clouds, y.points}))};
  Tensor grad_uv = with.call.empty(sizes_of(uv), with.type);
  const Norm norm = with.norm(moments, weight, bias, eps, slope);
  EdgeSteps<DeviceRuntime>::backward(
      y, summary, norm, with.input(grad, with.type, pooled), with.sums(sums, norm),
      with.call.sorted_slots(index, deterministic).slots, output(grad_uv), with.call);
  return grad_uv;
}

Neighborhoods neighborhoods(Arguments& with, const Tensor& values, const Tensor& index,
                            const Tensor& points) {
  const int64_t clouds = values.size(0), count = values.size(1);
  require(index.dim() == 3 && index.size(0) == clouds && index.size(1) == count,
          "an index of shape (B, N, K)");
  require(index.size(2) <= INT32_MAX && count <= INT32_MAX, "fewer than 2^31 points and slots");
  return {dtype_of(values),
          clouds,
          count,
          index.size(2),
          with.channels,
          with.call.indices(index),
          with.call.input(points, with.wide, {clouds, count, 3})};
}

Pair offset_max(Tensor features, Tensor index, Tensor points, Tensor weight) {
  Arguments with(features);
  const Sizes sizes = sizes_of(features);
  Tensor largest = with.call.empty(sizes, with.type);
  Tensor winners = with.call.empty(sizes, ScalarType::Int);
  OffsetMax<DeviceRuntime>::forward(neighborhoods(with, features, index, points),
                                    with.input(features, with.type, sizes),
                                    with.call.input(weight, with.wide, {with.channels, 3}),
                                    output(largest), output<int32_t>(winners), with.call);
  return {largest, winners};
}

Tensor offset_max_backward(Tensor grad, Tensor index, Tensor points, Tensor winners) {
  Arguments with(grad);
  Tensor result = with.per_channel(3);
  OffsetMax<DeviceRuntime>::weight_gradient(
      neighborhoods(with, grad, index, points), with.call.input(grad),
      with.call.input<int32_t>(winners, ScalarType::Int, sizes_of(grad)), output(result),
      with.call);
  return result;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("_norm_rows_moments", TORCH_BOX(&rows_moments));
  library.impl("_norm_rows_apply", TORCH_BOX(&rows_apply));
  library.impl("_norm_rows_sums", TORCH_BOX(&rows_sums));
  library.impl("_norm_rows_backward", TORCH_BOX(&rows_backward));
  library.impl("_norm_pool_moments", TORCH_BOX(&pool_moments));
  library.impl("_norm_pool_apply", TORCH_BOX(&pool_apply));
  library.impl("_norm_pool_sums", TORCH_BOX(&pool_sums));
  library.impl("_norm_pool_backward", TORCH_BOX(&pool_backward));
  library.impl("_norm_edge_moments", TORCH_BOX(&edge_moments));
  library.impl("_norm_edge_apply", TORCH_BOX(&edge_apply));
  library.impl("_norm_edge_sums", TORCH_BOX(&edge_sums));
  library.impl("_norm_edge_backward", TORCH_BOX(&edge_backward));
  library.impl("_offset_max", TORCH_BOX(&offset_max));
  library.impl("_offset_max_backward", TORCH_BOX(&offset_max_backward));
}

}  // namespace layerzoo::batch_norm
