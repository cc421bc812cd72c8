#include "common/torch.h"
#include "gather/gather.h"

namespace layerzoo {
namespace {

Tensor forward(Tensor features, Tensor index) {
  require(features.dim() == 3 && index.dim() >= 2 && index.size(0) == features.size(0),
          "features of shape (B, N, C) and an index of shape (B, ...)");
  Call call(features);
  const int64_t clouds = features.size(0), channels = features.size(2);
  Sizes sizes = sizes_of(index);
  sizes.push_back(channels);
  Tensor gathered = call.empty(sizes, features.scalar_type());
  gather_neighbors({.clouds = clouds,
                    .points = features.size(1),
                    .slots = clouds ? index.numel() / clouds : 0,
                    .row_bytes = channels * size_of(dtype_of(features)),
                    .features = call.input(features),
                    .index = call.indices(index),
                    .gathered = output(gathered)},
                   call);
  return gathered;
}

}  // namespace

LZ_REGISTER(library) { library.impl("gather_neighbors", TORCH_BOX(&forward)); }

}  // namespace layerzoo
