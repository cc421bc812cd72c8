#include "chamfer/chamfer.h"
#include "common/torch.h"
#include "packed/binding.h"

namespace layerzoo {
namespace {

using Bounds = std::optional<Tensor>;  // the lengths of a padded batch, or a packed one's offsets
using Batches = std::array<Batch, 2>;

// Calls body(op) with the Chamfer<T> of the points' type.
template <typename Body>
void with_pairs(Call& call, const Tensor& x, const Tensor& y, const Batches& batches,
                const std::string& metric, Reduction reduction, const Body& body) {
  require(metric == "squared" || metric == "euclidean", "a metric of squared or euclidean");
  const auto run = [&]<typename T>(T) {
    body(Chamfer<T>{.batch = {batches[0], batches[1]},
                    .points = {call.input<T>(x), call.input<T>(y)},
                    .dimensions = sizes_of(x).back(),
                    .euclidean = metric == "euclidean",
                    .reduction = reduction});
  };
  x.scalar_type() == ScalarType::Double ? run(double{}) : run(float{});
}

Sizes loss_sizes(const Batches& batches, Reduction reduction) {
  return reduction == Reduction::kNone ? Sizes{batches[0].clouds} : Sizes{};
}

Sizes index_sizes(const Tensor& points) {
  Sizes sizes = sizes_of(points);
  sizes.pop_back();
  return sizes;
}

SortedSlots sorted_choices(Call& call, const Tensor& nearest, bool deterministic) {
  if (!deterministic) return {};
  return call.sorted_slots(nearest.dim() == 1 ? torch::stable::unsqueeze(nearest, 0) : nearest,
                           true);
}

std::tuple<Tensor, Tensor, Tensor> forward(Tensor x, Tensor y, Bounds x_bounds, Bounds y_bounds,
                                           std::string metric, std::string reduction_name) {
  Call call(x);
  const Batches batches = paired_batches(call, x, y, x_bounds, y_bounds);
  const Reduction reduction = parse_reduction(reduction_name);
  const Tensor x_nearest = call.empty(index_sizes(x), ScalarType::Long);
  const Tensor y_nearest = call.empty(index_sizes(y), ScalarType::Long);
  const Tensor loss = call.empty(loss_sizes(batches, reduction), x.scalar_type());
  const auto run = [&]<typename T>(const Chamfer<T>& op) {
    chamfer_distance(
        op, {output<T>(loss), {output<int64_t>(x_nearest), output<int64_t>(y_nearest)}}, call);
  };
  with_pairs(call, x, y, batches, metric, reduction, run);
  return {loss, x_nearest, y_nearest};
}

std::tuple<Tensor, Tensor> backward(Tensor grad, Tensor x, Tensor y, Bounds x_bounds,
                                    Bounds y_bounds, Tensor x_nearest, Tensor y_nearest,
                                    std::string metric, std::string reduction_name,
                                    bool deterministic) {
  Call call(x);
  const Batches batches = paired_batches(call, x, y, x_bounds, y_bounds);
  const Reduction reduction = parse_reduction(reduction_name);
  const ScalarType type = x.scalar_type();
  const Tensor x_gradient = call.empty(sizes_of(x), type),
               y_gradient = call.empty(sizes_of(y), type);
  const auto run = [&]<typename T>(const Chamfer<T>& op) {
    const ChamferGradient<T> grads{
        .upstream = call.input<T>(grad, type, loss_sizes(batches, reduction)),
        .nearest = {call.input<int64_t>(x_nearest, ScalarType::Long, index_sizes(x)),
                    call.input<int64_t>(y_nearest, ScalarType::Long, index_sizes(y))},
        .sorted = {sorted_choices(call, x_nearest, deterministic),
                   sorted_choices(call, y_nearest, deterministic)},
        .gradient = {output<T>(x_gradient), output<T>(y_gradient)}};
    chamfer_backward(op, grads, call);
  };
  with_pairs(call, x, y, batches, metric, reduction, run);
  return {x_gradient, y_gradient};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("chamfer_distance", TORCH_BOX(&forward));
  library.impl("chamfer_distance_backward", TORCH_BOX(&backward));
  library.impl("chamfer_distance_packed", TORCH_BOX(&forward));
  library.impl("chamfer_distance_packed_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
