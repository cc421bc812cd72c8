// Inputs for kernels that only load whole packs.
#pragma once

#include "common/torch.h"

namespace layerzoo {
inline namespace LZ_DEVICE {

// As `call.input`, but aligned to 16 bytes: a view that isn't is replaced by a copy.
inline const void* aligned_input(Call& call, Tensor& tensor) {
  if (reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 != 0) {
    tensor = torch::stable::clone(tensor);
  }
  return call.input(tensor);
}

inline const void* aligned_input(Call& call, Tensor& tensor, ScalarType type, const Sizes& sizes) {
  require(tensor.scalar_type() == type && sizes_of(tensor) == sizes,
          "tensors of matching shapes and dtypes");
  return aligned_input(call, tensor);
}

}  // namespace LZ_DEVICE
}  // namespace layerzoo
