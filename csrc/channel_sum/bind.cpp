#include "channel_sum/channel_sum.h"
#include "common/torch.h"

namespace layerzoo {
namespace {

Tensor forward(Tensor features, Tensor index, std::optional<Tensor> weights) {
  require(features.dim() == 3 && index.dim() == 3 && index.size(0) == features.size(0),
          "features of shape (B, C, N) and an index of shape (B, M, K)");
  Call call(features);
  const int64_t clouds = features.size(0), channels = features.size(1), queries = index.size(1);
  Tensor sums = call.empty({clouds, channels, queries}, features.scalar_type());
  sum_channels({.dtype = dtype_of(features),
                .clouds = clouds,
                .channels = channels,
                .points = features.size(2),
                .queries = queries,
                .k = index.size(2),
                .features = call.input(features),
                .index = call.indices(index),
                .weights = call.input(weights, wide_type(features), sizes_of(index)),
                .sums = output(sums)},
               call);
  return sums;
}

}  // namespace

LZ_REGISTER(library) { library.impl("sum_channels", TORCH_BOX(&forward)); }

}  // namespace layerzoo
