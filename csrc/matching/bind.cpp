#include "common/torch.h"
#include "matching/matching.h"

namespace layerzoo {
namespace {

std::tuple<Tensor, Tensor> match(Tensor x, Tensor y, double tolerance, bool print_failure) {
  Call call(x);
  const ScalarType type = x.scalar_type();
  require(x.dim() == 3 && x.size(2) > 0, "points of shape (B, N, D)");
  require(x.size(1) * x.size(2) < (1 << 30), "fewer than 2^30 coordinates in a cloud");
  require(type == wide_type(x), "float32 or float64 points");
  require(tolerance > 0, "a tolerance above 0");
  Tensor rows = call.empty({x.size(0), x.size(1)}, ScalarType::Long);
  Tensor error = call.empty({x.size(0)}, type);
  const auto solve = [&]<typename T>(T) {
    const Matching<T> op{.x = call.input<T>(x),
                         .y = call.input<T>(y, type, sizes_of(x)),
                         .clouds = x.size(0),
                         .count = static_cast<int>(x.size(1)),
                         .dimensions = static_cast<int>(x.size(2)),
                         .tolerance = tolerance,
                         .print_failure = print_failure,
                         .match = output<int64_t>(rows),
                         .error = output<T>(error)};
    match_points(op, call);
  };
  type == ScalarType::Double ? solve(double{}) : solve(float{});
  return {rows, error};
}

}  // namespace

LZ_REGISTER(library) { library.impl("match_points", TORCH_BOX(&match)); }

}  // namespace layerzoo
