#include "common/torch.h"
#include "reduce/reduce.h"

namespace layerzoo {
namespace {

Neighborhoods describe(Call& call, const Tensor& features, const Tensor& index) {
  require(features.dim() == 3 && index.dim() == 3 && index.size(0) == features.size(0),
          "features of shape (B, N, C) and an index of shape (B, M, K)");
  require(index.size(2) <= INT32_MAX, "fewer than 2^31 neighbours");
  return {.dtype = dtype_of(features),
          .clouds = features.size(0),
          .points = features.size(1),
          .queries = index.size(1),
          .neighbors = index.size(2),
          .channels = features.size(2),
          .features = call.input(features),
          .index = call.indices(index)};
}

Sizes reduced_sizes(const Neighborhoods& table) {
  return {table.clouds, table.queries, table.channels};
}

Tensor sum(Tensor features, Tensor index, std::optional<Tensor> weights, bool mean) {
  Call call(features);
  const Neighborhoods table = describe(call, features, index);
  Tensor reduced = call.empty(reduced_sizes(table), features.scalar_type());
  const void* factors = call.input(weights, wide_type(features), sizes_of(index));
  reduce_neighbors(table, Sum{factors, mean, output(reduced)}, call);
  return reduced;
}

std::tuple<Tensor, Tensor> extreme(Tensor features, Tensor index, bool smallest) {
  Call call(features);
  const Neighborhoods table = describe(call, features, index);
  Tensor reduced = call.empty(reduced_sizes(table), features.scalar_type());
  Tensor winners = call.empty(reduced_sizes(table), ScalarType::Int);
  auto* slots = output<int32_t>(winners);
  reduce_neighbors(table, Extreme{smallest, output(reduced), slots}, call);
  return {reduced, winners};
}

Tensor dot(Tensor features, Tensor index, Tensor rows) {
  Call call(features);
  const Neighborhoods table = describe(call, features, index);
  Tensor dots = call.empty(sizes_of(index), wide_type(features));
  const void* values = call.input(rows, features.scalar_type(), reduced_sizes(table));
  dot_neighbors(table, {values, output(dots)}, call);
  return dots;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("sum_neighbors", TORCH_BOX(&sum));
  library.impl("max_neighbors", TORCH_BOX(&extreme));
  library.impl("dot_neighbors", TORCH_BOX(&dot));
}

}  // namespace layerzoo
