// Turns tensors into what a convolution's kernels take.
#pragma once

#include "common/torch.h"
#include "convolve_neighbors/convolve_neighbors.h"

namespace layerzoo {
inline namespace LZ_DEVICE {

using Optional = std::optional<Tensor>;

inline const int* table_of(Call& call, const Tensor& index) {
  require(index.dim() == 2 && index.scalar_type() == ScalarType::Int, "an int32 table (Q, K)");
  require(index.size(0) < INT32_MAX && index.size(1) < INT32_MAX, "fewer than 2^31 rows");
  return call.input<int>(index);
}

inline Parameter per_channel(Call& call, const Optional& values, int64_t channels) {
  if (!values) return {};
  require(sizes_of(*values) == Sizes{channels}, "a value for each output channel");
  return {call.input(*values), dtype_of(*values)};
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo
