#ifdef USE_CUDA

#include "cells_from_zero/cells_from_zero.h"
#include "common/torch.h"

namespace layerzoo {
namespace {

Tensor forward(Tensor points, double size, Tensor offsets) {
  require(points.dim() == 2 && points.size(1) == 3 && points.scalar_type() == ScalarType::Float,
          "float32 points of shape (P, 3)");
  require(offsets.dim() == 1 && offsets.size(0) > 0, "offsets of shape (B + 1,)");
  Call call(points);
  Tensor cells = call.empty(sizes_of(points), ScalarType::Float);
  cells_from_zero({.clouds = {offsets.size(0) - 1, points.size(0), call.indices(offsets)},
                   .size = static_cast<float>(size),
                   .points = call.input<float>(points),
                   .cells = output<float>(cells)},
                  call);
  return cells;
}

}  // namespace

LZ_REGISTER(library) { library.impl("_cells_from_zero", TORCH_BOX(&forward)); }

}  // namespace layerzoo

#endif
