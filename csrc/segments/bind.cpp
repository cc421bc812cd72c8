#include "common/torch.h"
#include "segments/segments.h"

namespace layerzoo {
namespace {

using Optional = std::optional<Tensor>;

Segments describe(Call& call, const Tensor& values, const Tensor& offsets, const Optional& order,
                  std::optional<int64_t> given_rows = {}) {
  require(values.dim() == 2 && offsets.dim() == 1 && offsets.size(0) > 0,
          "values of two dimensions and offsets of shape (B + 1,)");
  const int64_t rows = given_rows.value_or(values.size(0));
  require(rows >= 0, "0 or more rows");
  return {.dtype = dtype_of(values),
          .count = offsets.size(0) - 1,
          .rows = rows,
          .channels = values.size(1),
          .offsets = call.indices(offsets),
          .order = call.input<int64_t>(order, ScalarType::Long, {rows})};
}

Tensor sum(Tensor values, Tensor offsets, Optional order, bool mean) {
  Call call(values);
  const Segments segments = describe(call, values, offsets, order);
  Tensor folded = call.empty({segments.count, segments.channels}, values.scalar_type());
  compute(segments, SegmentSum{call.input(values), mean, output(folded)}, call);
  return folded;
}

std::tuple<Tensor, Tensor> extreme(Tensor values, Tensor offsets, Optional order, bool smallest) {
  Call call(values);
  const Segments segments = describe(call, values, offsets, order);
  require(segments.rows <= INT32_MAX, "fewer than 2^31 rows for a max or min");
  Tensor folded = call.empty({segments.count, segments.channels}, values.scalar_type());
  Tensor winners = call.empty(sizes_of(folded), ScalarType::Int);
  compute(segments,
          SegmentExtreme{call.input(values), smallest, output(folded), output<int32_t>(winners)},
          call);
  return {folded, winners};
}

Tensor softmax(Tensor values, Tensor offsets, Optional order) {
  Call call(values);
  const Segments segments = describe(call, values, offsets, order);
  Tensor shares = call.empty(sizes_of(values), values.scalar_type());
  compute(segments, SegmentSoftmax{call.input(values), output(shares)}, call);
  return shares;
}

Tensor spread(Tensor folded, Tensor offsets, Optional order, Optional winners, int64_t rows,
              bool mean) {
  Call call(folded);
  const Segments segments = describe(call, folded, offsets, order, rows);
  require(folded.size(0) == segments.count, "a row for each segment");
  require(!winners || !mean, "winners or a mean, not both");
  Tensor result = call.empty({rows, segments.channels}, folded.scalar_type());
  const auto* chosen = call.input<int32_t>(winners, ScalarType::Int, sizes_of(folded));
  compute(segments, SegmentSpread{call.input(folded), chosen, mean, output(result)}, call);
  return result;
}

}  // namespace

LZ_REGISTER(library) {
  library.impl("sum_segments", TORCH_BOX(&sum));
  library.impl("max_segments", TORCH_BOX(&extreme));
  library.impl("softmax_segments", TORCH_BOX(&softmax));
  library.impl("spread_segments", TORCH_BOX(&spread));
}

}  // namespace layerzoo
