#include "common/torch.h"
#include "voxelize/voxelize.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> forward(Tensor points, std::vector<double> size,
                                                           std::optional<Tensor> offsets,
                                                           int64_t levels, bool narrow) {
  require(points.dim() == 2 && points.size(1) >= 1 && points.size(1) <= 3 &&
              points.size(1) == std::ssize(size) && points.scalar_type() == wide_type(points),
          "float32 or float64 points of shape (P, D), for D <= 3, and D sizes");
  require(!offsets || (offsets->dim() == 1 && offsets->size(0) > 0), "offsets of shape (B + 1,)");
  require(levels >= 1 && levels <= kMostLevels, "1 to 21 levels");
  const int64_t rows = points.size(0), dimensions = points.size(1);
  const int64_t clouds = offsets ? offsets->size(0) - 1 : 1;
  require(rows < INT32_MAX && clouds < INT32_MAX, "fewer than 2^31 points and clouds");

  Call call(points);
  Tensor coords = call.empty({levels, rows, dimensions}, ScalarType::Int);
  Tensor index = call.empty({levels, rows}, ScalarType::Long);
  Tensor starts = call.empty({levels, rows + 1}, ScalarType::Long);
  Tensor order = call.empty({rows}, ScalarType::Long);
  Tensor summary = call.empty({levels * (clouds + 1) + 1}, ScalarType::Long);
  size.resize(3, 1);
  voxelize({.dtype = dtype_of(points),
            .rows = rows,
            .dimensions = static_cast<int>(dimensions),
            .levels = static_cast<int>(levels),
            .narrow = narrow && clouds < 1 << 16,
            .size = {size[0], size[1], size[2]},
            .clouds = {clouds, rows, call.indices(offsets)},
            .points = call.input(points),
            .coords = output<int>(coords),
            .index = output<int64_t>(index),
            .starts = output<int64_t>(starts),
            .order = output<int64_t>(order),
            .summary = output<int64_t>(summary)},
           call);
  return {coords, index, starts, order, summary};
}

}  // namespace

LZ_REGISTER(library) { library.impl("voxelize", TORCH_BOX(&forward)); }

}  // namespace layerzoo
