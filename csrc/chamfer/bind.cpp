#include "chamfer/chamfer.h"
#include "common/torch.h"

namespace layerzoo {
namespace {

using Lengths = std::optional<Tensor>;

// Calls body(op) with the Chamfer<T> of the points' type.
template <typename Body>
void with_pairs(Call& call, const Tensor& x, const Tensor& y, const Lengths& x_lengths,
                const Lengths& y_lengths, const std::string& metric, Reduction reduction,
                const Body& body) {
  const Batch xs = call.padded_batch(x, x_lengths, "x_lengths");
  const Batch ys = call.padded_batch(y, y_lengths, "y_lengths");
  const ScalarType type = x.scalar_type();
  const int64_t dimensions = x.size(2);
  require(type == wide_type(x), "float32 or float64 points");
  require(dimensions > 0, "points with at least one coordinate");
  require(metric == "squared" || metric == "euclidean", "a metric of squared or euclidean");
  const auto run = [&]<typename T>(T) {
    body(Chamfer<T>{
        .batch = {xs, ys},
        .points = {call.input<T>(x), call.input<T>(y, type, {xs.clouds, ys.capacity, dimensions})},
        .dimensions = dimensions,
        .euclidean = metric == "euclidean",
        .reduction = reduction});
  };
  type == ScalarType::Double ? run(double{}) : run(float{});
}

Sizes loss_sizes(const Tensor& x, Reduction reduction) {
  return reduction == Reduction::kNone ? Sizes{x.size(0)} : Sizes{};
}

Sizes index_sizes(const Tensor& points) {
  require(points.dim() == 3, "points of shape (B, N, D)");
  return {points.size(0), points.size(1)};
}

std::tuple<Tensor, Tensor, Tensor> forward(Tensor x, Tensor y, Lengths x_lengths, Lengths y_lengths,
                                           std::string metric, std::string reduction_name) {
  Call call(x);
  const Reduction reduction = parse_reduction(reduction_name);
  const Tensor x_nearest = call.empty(index_sizes(x), ScalarType::Long);
  const Tensor y_nearest = call.empty(index_sizes(y), ScalarType::Long);
  const Tensor loss = call.empty(loss_sizes(x, reduction), x.scalar_type());
  const auto run = [&]<typename T>(const Chamfer<T>& op) {
    chamfer_distance(
        op, {output<T>(loss), {output<int64_t>(x_nearest), output<int64_t>(y_nearest)}}, call);
  };
  with_pairs(call, x, y, x_lengths, y_lengths, metric, reduction, run);
  return {loss, x_nearest, y_nearest};
}

std::tuple<Tensor, Tensor> backward(Tensor grad, Tensor x, Tensor y, Lengths x_lengths,
                                    Lengths y_lengths, Tensor x_nearest, Tensor y_nearest,
                                    std::string metric, std::string reduction_name,
                                    bool deterministic) {
  Call call(x);
  const Reduction reduction = parse_reduction(reduction_name);
  const ScalarType type = x.scalar_type();
  const Tensor x_gradient = call.empty(sizes_of(x), type),
               y_gradient = call.empty(sizes_of(y), type);
  const auto run = [&]<typename T>(const Chamfer<T>& op) {
    const ChamferGradient<T> grads{
        .upstream = call.input<T>(grad, type, loss_sizes(x, reduction)),
        .nearest = {call.input<int64_t>(x_nearest, ScalarType::Long, index_sizes(x)),
                    call.input<int64_t>(y_nearest, ScalarType::Long, index_sizes(y))},
        .sorted = {call.sorted_slots(x_nearest, deterministic),
                   call.sorted_slots(y_nearest, deterministic)},
        .gradient = {output<T>(x_gradient), output<T>(y_gradient)}};
    chamfer_backward(op, grads, call);
  };
  with_pairs(call, x, y, x_lengths, y_lengths, metric, reduction, run);
  return {x_gradient, y_gradient};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("chamfer_distance", TORCH_BOX(&forward));
  library.impl("chamfer_distance_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
