#include "common/torch.h"
#include "edge_list/edge_list.h"

namespace layerzoo {
namespace {

Tensor summarize_batch(Tensor batch, int64_t clouds) {
  require(batch.dim() == 1 && clouds >= 0, "a batch of shape (N,), and 0 or more clouds");
  Call call(batch);
  Tensor summary = call.empty({clouds + 2}, ScalarType::Long);
  summarize({call.indices(batch), batch.size(0), clouds, output<int64_t>(summary)}, call);
  return summary;
}

std::tuple<Tensor, Tensor> edge_list(Tensor index, std::optional<Tensor> batch, Tensor offsets,
                                     bool neighbors_first) {
  require(index.dim() == 2 && offsets.dim() == 1, "an index of shape (M, K) and offsets of (B,)");
  require(!batch || sizes_of(*batch) == Sizes{index.size(0)}, "a batch of shape (M,)");
  Call call(index);
  Tensor edges = call.empty({2 * index.numel()}, ScalarType::Long);
  Tensor count = call.empty({}, ScalarType::Long);
  list_edges({.index = call.input<int64_t>(index, ScalarType::Long, sizes_of(index)),
              .slots = index.numel(),
              .k = index.size(1),
              .batch = call.indices(batch),
              .offsets = call.indices(offsets),
              .clouds = offsets.size(0),
              .neighbors_first = neighbors_first,
              .edges = output<int64_t>(edges),
              .count = output<int64_t>(count)},
             call);
  return {edges, count};
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("summarize_batch", TORCH_BOX(&summarize_batch));
  library.impl("edge_list", TORCH_BOX(&edge_list));
}

}  // namespace layerzoo
