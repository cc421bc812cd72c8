// The gradient of one point's term. It goes to that point, and with a minus sign to its neighbour.
#pragma once

#include "chamfer/chamfer.h"

namespace layerzoo {

template <typename T>
struct Pull {
  int64_t neighbor = -1;  // local to its cloud
  T scale = 0;            // of the offset from the neighbour; without one, the gradient itself
  T shrink = 1;           // of both points, where the square of their offset overflows
  const T *own = nullptr, *other = nullptr;

  // `divisor` is the number of pairs in a mean, and otherwise 1.
  LZ_INLINE Pull(const Chamfer<T>& op, const ChamferGradient<T>& grads, int64_t divisor, int side,
                 int64_t pair, int64_t i) {
    const int64_t count = op.counted(side, pair);
    if (i >= count) return;
    const int64_t index = grads.nearest[side][op.row(side, pair, i)];
    neighbor = checked_index(index < 0 ? index : index - op.first_index(1 - side, pair),
                             op.batch[1 - side].length(pair));
    if (neighbor < 0) {
      scale = std::numeric_limits<T>::quiet_NaN();
      return;
    }
    own = op.point(side, pair, i);
    other = op.point(1 - side, pair, neighbor);
    scale = grads.upstream[op.reduction == Reduction::kNone ? pair : 0] / (count * divisor);
    if (op.euclidean) {
      T squared = squared_distance(own, other, op.dimensions);
      if (std::isinf(squared))
        squared = op.shrunk_squared_distance(own, other), shrink = op.kShrink;
      scale = squared > 0 ? scale / std::sqrt(squared) : 0;
    } else {
      scale *= 2;
    }
  }

  LZ_INLINE T operator[](int64_t axis) const {
    return neighbor < 0 ? scale : scale * (own[axis] * shrink - other[axis] * shrink);
  }
};

}  // namespace layerzoo
