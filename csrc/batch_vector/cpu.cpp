#include "batch_vector/batch_vector.h"

namespace layerzoo {

std::array<CloudOffsets, 2> find_offsets(const std::array<CloudNumbers, 2>& vectors,
                                         CpuRuntime& runtime) {
  int64_t clouds = 1;
  for (const CloudNumbers& numbers : vectors) {
    bool is_sorted = true;
    for (int64_t row = 0; row < numbers.rows; ++row) is_sorted &= !numbers.is_out_of_order(row);
    numbers.check(is_sorted, numbers[numbers.rows - 1]);
    clouds = std::max(clouds, numbers[numbers.rows - 1] + 1);
  }
  const auto offsets_of = [&](const CloudNumbers& numbers) {
    std::vector<int64_t> offsets;
    for (int64_t row = 0; row < numbers.rows; ++row) offsets.resize(numbers[row] + 1, row);
    offsets.resize(clouds + 1, numbers.rows);
    return CloudOffsets{offsets, to_device(offsets, runtime)};
  };
  return {offsets_of(vectors[0]), offsets_of(vectors[1])};
}

const int64_t* to_device(const std::vector<int64_t>& values, CpuRuntime& runtime) {
  int64_t* copy = runtime.scratch<int64_t>(values.size());
  std::copy(values.begin(), values.end(), copy);
  return copy;
}

}  // namespace layerzoo
