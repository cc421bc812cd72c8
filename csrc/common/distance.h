// The one squared distance: summed in axis order and never fused, so that every device and the
// reference round alike and rank neighbours alike.
#pragma once

#include "common/dtype.h"

namespace layerzoo {

// sum + difference², rounded twice. Host code is built with -ffp-contract=off.
template <typename T>
LZ_INLINE T add_square(T sum, T difference) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) {
    return __fadd_rn(sum, __fmul_rn(difference, difference));
  } else {
    return __dadd_rn(sum, __dmul_rn(difference, difference));
  }
#else
  return sum + difference * difference;
#endif
}

template <typename T>
LZ_INLINE T squared_norm(T x, T y, T z) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return add_square(add_square(__fmul_rn(x, x), y), z);
  return add_square(add_square(add_square(T{0}, x), y), z);
#else
  return x * x + y * y + z * z;
#endif
}

template <typename T>
LZ_INLINE T squared_distance(const T* a, const T* b, int64_t dimensions) {
  T sum = 0;
  for (int64_t axis = 0; axis < dimensions; ++axis) sum = add_square(sum, a[axis] - b[axis]);
  return sum;
}

}  // namespace layerzoo
