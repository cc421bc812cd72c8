// A task sorts one cloud along one curve.
#include <vector>

#include "primitives/cpu_sort.h"
#include "serialize/serialize.h"

namespace layerzoo {

void serialize(const Serialization& op, CpuRuntime& runtime) {
  const Batch& batch = op.batch;
  if (batch.start(0) != 0 || batch.start(batch.clouds) != batch.rows) {
    throw std::invalid_argument("offsets must rise from 0 to the number of rows");
  }
  for (int64_t cloud = 0; cloud < batch.clouds; ++cloud) {
    const int64_t begin = 3 * batch.start(cloud), end = begin + 3 * batch.length(cloud);
    uint32_t extent = 0;
    for (int64_t i = begin; i < end; ++i) {
      extent = std::max(extent, checked_coordinate(op.coords[i], 31) + 1);
    }
    op.depth[cloud] =
        op.given_depth ? clamped_depth(op.given_depth[cloud]) : std::bit_width(extent);
  }
  runtime.parallel_for(op.curve_count * batch.clouds, 1, [&](int64_t begin, int64_t end) {
    std::vector<KeyedRow> coded;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t curve = task / batch.clouds, cloud = task % batch.clouds;
      const int64_t first = batch.start(cloud), last = first + batch.length(cloud);
      coded.clear();
      for (int64_t row = first; row < last; ++row) {
        coded.emplace_back(
            curve_code(op.coords, row, op.curves[curve], op.depth[cloud], op.levels()), row);
      }
      sort_rows(coded.data(), std::ssize(coded));
      int32_t* order = op.order + curve * batch.rows + first;
      for (const auto& [code, row] : coded) *order++ = row;
    }
  });
}

}  // namespace layerzoo
