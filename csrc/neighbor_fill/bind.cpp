#include "common/torch.h"
#include "neighbor_fill/neighbor_fill.h"

namespace layerzoo {
namespace {

using Maps = std::tuple<Tensor, Tensor, Tensor>;

// Reads three (B, C, length) maps and allocates three of (B, C, result_length).
Maps bind_maps(Fill& fill, Call& call, const Tensor (&maps)[3], int64_t length,
               int64_t result_length) {
  const auto bind = [&](int map) {
    require(maps[map].dim() == 3, "maps of three dimensions");
    const int64_t channels = fill.channels[map] = maps[map].size(1);
    const ScalarType type = maps[0].scalar_type();
    fill.inputs[map] = call.input(maps[map], type, {fill.clouds, channels, length});
    Tensor result = call.empty({fill.clouds, channels, result_length}, type);
    fill.outputs[map] = output(result);
    return result;
  };
  return {bind(0), bind(1), bind(2)};
}

Fill describe(Call& call, const Tensor& x, const Tensor& neighbors, int64_t points) {
  require(neighbors.dim() == 3, "neighbors of shape (B, M, K)");
  require(points >= 0, "a number of points that is not negative");
  return {.dtype = dtype_of(x),
          .clouds = neighbors.size(0),
          .points = points,
          .slots = neighbors.size(1) * neighbors.size(2),
          .neighbors = call.indices(neighbors)};
}

Maps forward(Tensor x, Tensor y, Tensor z, Tensor neighbors) {
  Call call(x);
  require(x.dim() == 3, "x of shape (B, C, N)");
  Fill fill = describe(call, x, neighbors, x.size(2));
  Maps filled = bind_maps(fill, call, {x, y, z}, fill.points, fill.slots);
  neighbor_fill(fill, call);
  return filled;
}

Maps backward(Tensor x, Tensor y, Tensor z, Tensor neighbors, int64_t points, bool deterministic) {
  Call call(x);
  Fill fill = describe(call, x, neighbors, points);
  Maps gradients = bind_maps(fill, call, {x, y, z}, fill.slots, fill.points);
  const bool needs_sort = deterministic && points > kOrderedFillPoints;
  neighbor_fill_backward(fill, call.sorted_slots(neighbors, needs_sort), call);
  return gradients;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("neighbor_fill", TORCH_BOX(&forward));
  library.impl("neighbor_fill_backward", TORCH_BOX(&backward));
}

}  // namespace layerzoo
