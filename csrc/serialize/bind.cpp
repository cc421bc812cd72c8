#include "common/torch.h"
#include "serialize/serialize.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor> forward(Tensor coords, std::optional<Tensor> offsets,
                                   std::optional<Tensor> depth, std::vector<int64_t> curves) {
  require(coords.dim() == 2 && coords.size(1) == 3, "coords of shape (P, 3)");
  require(curves.size() <= kMostCurves, "at most 4 curves");
  const int64_t rows = coords.size(0), count = curves.size();
  require(rows < 1 << 29, "fewer than 2^29 rows");
  Call call(coords);
  Batch batch = offsets ? call.packed_batch(rows, *offsets, rows) : Batch{1, rows, rows};
  require(batch.clouds > 0 || rows == 0, "offsets of shape (B + 1,)");
  require(!depth || sizes_of(*depth) == Sizes{batch.clouds}, "a depth for each cloud");
  Tensor order = call.empty({count, rows}, ScalarType::Int);
  Tensor used_depth = call.empty({batch.clouds}, ScalarType::Int);
  Serialization op{.batch = batch,
                   .coords = call.indices(coords),
                   .curve_count = static_cast<int>(count),
                   .given_depth = call.indices(depth),
                   .order = output<int32_t>(order),
                   .depth = output<int32_t>(used_depth)};
  std::copy(curves.begin(), curves.end(), op.curves);
  serialize(op, call);
  return {order, used_depth};
}

}  // namespace

LZ_REGISTER(library) { library.impl("serialize", TORCH_BOX(&forward)); }

}  // namespace layerzoo
