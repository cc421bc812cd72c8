#include "common/torch.h"
#include "group_rows/group_rows.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor> forward(Tensor index, int64_t count) {
  require(index.dim() == 1 && count >= 0, "an index of shape (P,), and 0 or more groups");
  require(index.size(0) <= INT32_MAX, "an index of fewer than 2^31 rows");
  Call call(index);
  Tensor offsets = call.empty({count + 1}, ScalarType::Long);
  Tensor order = call.empty({index.size(0)}, ScalarType::Long);
  group_rows({.index = call.indices(index),
              .rows = index.size(0),
              .groups = count,
              .offsets = output<int64_t>(offsets),
              .order = output<int64_t>(order)},
             call);
  return {offsets, order};
}

}  // namespace

LZ_REGISTER(library) { library.impl("group_rows", TORCH_BOX(&forward)); }

}  // namespace layerzoo
