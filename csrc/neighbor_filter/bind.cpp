#include "common/torch.h"
#include "neighbor_filter/neighbor_filter.h"

namespace layerzoo {
namespace {

NeighborFilter arguments(Call& call, const Tensor& x, const Tensor& y, const Tensor& z,
                         const Tensor& offsets, const Tensor& taps, const Tensor& slopes) {
  require(x.dim() == 3 && offsets.dim() == 4 && offsets.size(2) > 0,
          "maps of shape (B, C, K*N) and offsets of shape (B, 3, K, N), with K above 0");
  const int64_t clouds = x.size(0), channels = x.size(1);
  const int64_t k = offsets.size(2), points = offsets.size(3);
  const auto map = [&](const Tensor& tensor) {
    return call.input(tensor, x.scalar_type(), {clouds, channels, k * points});
  };
  return {.dtype = dtype_of(x),
          .clouds = clouds,
          .channels = channels,
          .k = k,
          .points = points,
          .maps = {map(x), map(y), map(z)},
          .offsets = call.input(offsets, wide_type(x), {clouds, 3, k, points}),
          .taps = call.input(taps, wide_type(x), {3, channels, k}),
          .slopes = call.input(slopes, wide_type(x), {3, channels, k})};
}

Sizes result_sizes(const NeighborFilter& op) { return {op.clouds, 3 * op.channels, op.points}; }

Tensor forward(Tensor x, Tensor y, Tensor z, Tensor offsets, Tensor taps, Tensor slopes) {
  Call call(x);
  const NeighborFilter op = arguments(call, x, y, z, offsets, taps, slopes);
  Tensor result = call.empty(result_sizes(op), x.scalar_type());
  filter_neighbors(op, output(result), call);
  return result;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(Tensor grad, Tensor x, Tensor y,
                                                            Tensor z, Tensor offsets, Tensor taps,
                                                            Tensor slopes) {
  Call call(x);
  const NeighborFilter op = arguments(call, x, y, z, offsets, taps, slopes);
  const auto like = [&](const Tensor& input) {
    return call.empty(sizes_of(input), input.scalar_type());
  };
  const Tensor grad_x = like(x), grad_y = like(y), grad_z = like(z);
  const Tensor grad_taps = like(taps), grad_slopes = like(slopes);
  filter_backward(op,
                  {.upstream = call.input(grad, x.scalar_type(), result_sizes(op)),
                   .maps = {output(grad_x), output(grad_y), output(grad_z)},
                   .taps = output(grad_taps),
                   .slopes = output(grad_slopes)},
                  call);
  return {grad_x, grad_y, grad_z, grad_taps, grad_slopes};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("_filter_neighbors", TORCH_BOX(&forward));
  library.impl("_filter_neighbors_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
