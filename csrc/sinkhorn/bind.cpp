#include <cmath>

#include "common/torch.h"
#include "packed/binding.h"
#include "sinkhorn/sinkhorn.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor, Tensor> divergence(Tensor x, Tensor y, std::optional<Tensor> x_bounds,
                                              std::optional<Tensor> y_bounds, double blur,
                                              double scaling) {
  Call call(x);
  const auto batches = paired_batches(call, x, y, x_bounds, y_bounds);
  const ScalarType type = x.scalar_type();
  require(blur > 0 && std::isfinite(blur), "a finite blur above 0");
  require(scaling > 0 && scaling <= kMaxScaling, "a scaling above 0 and at most 0.9999");
  Tensor result = call.empty({batches[0].clouds}, type);
  Tensor x_gradient = call.empty(sizes_of(x), type), y_gradient = call.empty(sizes_of(y), type);
  const auto solve = [&]<typename T>(T) {
    const Sinkhorn<T> op{.batch = {batches[0], batches[1]},
                         .points = {call.input<T>(x), call.input<T>(y)},
                         .dimensions = sizes_of(x).back(),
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

LZ_REGISTER(library) {
  library.impl("sinkhorn_divergence", TORCH_BOX(&divergence));
  library.impl("sinkhorn_divergence_packed", TORCH_BOX(&divergence));
}

}  // namespace layerzoo
