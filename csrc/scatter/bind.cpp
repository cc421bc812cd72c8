#include "common/torch.h"
#include "scatter/scatter.h"

namespace layerzoo {
namespace {

Tensor forward(Tensor values, Tensor index, std::optional<Tensor> weights,
               std::optional<Tensor> winners, int64_t points, bool deterministic) {
  require(values.dim() == 3 && index.dim() == 3 && index.size(0) == values.size(0) &&
              index.size(1) == values.size(1),
          "values of shape (B, M, C) and an index of shape (B, M, K)");
  require(points >= 0, "a number of points that is not negative");
  require(!weights || !winners, "weights or winners, not both");
  Call call(values);
  Tensor sums = call.empty({values.size(0), points, values.size(2)}, values.scalar_type());
  scatter_neighbors({.dtype = dtype_of(values),
                     .clouds = values.size(0),
                     .points = points,
                     .queries = values.size(1),
                     .neighbors = index.size(2),
                     .channels = values.size(2),
                     .values = call.input(values),
                     .index = call.indices(index),
                     .weights = call.input(weights, wide_type(values), sizes_of(index)),
                     .winners = call.input<int32_t>(winners, ScalarType::Int, sizes_of(values)),
                     .sums = output(sums)},
                    call.sorted_slots(index, deterministic), call);
  return sums;
}

}  // namespace

LZ_REGISTER(library) { library.impl("scatter_neighbors", TORCH_BOX(&forward)); }

}  // namespace layerzoo
