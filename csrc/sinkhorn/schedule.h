// The scales that a pair of clouds is solved at, from its bounding box's diagonal down to the blur.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "common/dtype.h"

namespace layerzoo {

// Pass 0 starts the potentials and pass 1 refines them, both at the first scale. From pass 2 the
// scale falls from there; the last two passes are at the blur.
template <typename T>
struct Schedule {
  int64_t passes = 0;  // 0 for a pair that is empty or not finite
  bool is_finite = true;
  // Kernels measure lengths in a power of two near the diagonal: exact, and no square overflows.
  double unit = 1;
  T inverse_unit = 1;
  T first = 1, last = 1;  // scales, in that unit
  T log2_scaling = 0;

  // Scores are multiplied by this before exp2: log2(e) / (2 scale²).
  LZ_INLINE T sharpness(int64_t pass) const {
    const T step = pass < 2 ? 0 : pass - 2;
    const T scale = pass >= passes - 2 ? last : first * std::exp2(step * log2_scaling);
    return std::numbers::log2e_v<T> / (2 * scale * scale);
  }
};

template <typename T>
LZ_INLINE Schedule<T> make_schedule(double diagonal, double blur, double scaling) {
  if (!std::isfinite(diagonal)) return {.passes = 0, .is_finite = false};
  const double first = std::fmax(std::fmax(diagonal, blur), double{std::numeric_limits<T>::min()});
  const double last = std::fmax(blur, first * 0x1p-50);  // any finer, and 1 / scale² overflows
  int exponent;
  std::frexp(first, &exponent);
  const double unit = std::ldexp(1.0, exponent);
  // The margin keeps devices from disagreeing when the ratio is a whole power of `scaling`.
  const double falling = std::ceil(std::log(last / first) / std::log(scaling) - 1e-9);
  return {.passes = 4 + static_cast<int64_t>(falling),
          .is_finite = true,
          .unit = unit,
          .inverse_unit = static_cast<T>(1 / unit),
          .first = static_cast<T>(first / unit),
          .last = static_cast<T>(last / unit),
          .log2_scaling = static_cast<T>(std::log2(scaling))};
}

}  // namespace layerzoo
