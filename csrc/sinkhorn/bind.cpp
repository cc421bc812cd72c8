#include <cmath>

#include "common/torch.h"
#include "sinkhorn/sinkhorn.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor, Tensor> divergence(Tensor x, Tensor y, std::optional<Tensor> x_lengths,
                                              std::optional<Tensor> y_lengths, double blur,
                                              double scaling) {
  Call call(x);
  const Batch xs = call.padded_batch(x, x_lengths, "x_lengths");
  const Batch ys = call.padded_batch(y, y_lengths, "y_lengths");
  const ScalarType type = x.scalar_type();
  const int64_t dimensions = x.size(2);
  require(type == wide_type(x), "float32 or float64 points");
  require(dimensions > 0, "points with at least one coordinate");
  require(blur > 0 && std::isfinite(blur), "a finite blur above 0");
  require(scaling > 0 && scaling < 1, "a scaling between 0 and 1");
  Tensor result = call.empty({xs.clouds}, type);
  Tensor x_gradient = call.empty(sizes_of(x), type), y_gradient = call.empty(sizes_of(y), type);
  const auto solve = [&]<typename T>(T) {
    const Sinkhorn<T> op{
        .batch = {xs, ys},
        .points = {call.input<T>(x), call.input<T>(y, type, {xs.clouds, ys.capacity, dimensions})},
        .dimensions = dimensions,
        .blur = blur,
        .scaling = scaling,
        .divergence = output<T>(result),
        .gradient = {output<T>(x_gradient), output<T>(y_gradient)}};
    sinkhorn_divergence(op, call);
  };
  type == ScalarType::Double ? solve(double{}) : solve(float{});
  return {result, x_gradient, y_gradient};
}

}  // namespace

LZ_REGISTER(library) { library.impl("sinkhorn_divergence", TORCH_BOX(&divergence)); }

}  // namespace layerzoo
