// Graph libraries number each row's cloud in a sorted batch vector. This turns such vectors into
// offsets that the host knows too, so on a GPU it waits for the stream.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "common/batch.h"
#include "common/runtime.h"

namespace layerzoo {

struct CloudNumbers {
  Indices batch;  // (rows,); null puts all rows in cloud 0
  int64_t rows = 0;
  const char* name = "batch";

  LZ_INLINE int64_t operator[](int64_t row) const { return row < 0 ? -1 : batch ? batch[row] : 0; }
  LZ_INLINE bool is_out_of_order(int64_t row) const {
    return (*this)[row] < 0 || (*this)[row] < (*this)[row - 1];
  }

  void check(bool is_sorted, int64_t last_number) const {
    if (!is_sorted) {
      throw std::invalid_argument(
          std::string("expected the points in the order of their clouds: ") + name +
          " must be sorted and not negative");
    }
    if (last_number >= INT32_MAX) {
      throw std::invalid_argument(std::string("expected numbers below two billion in ") + name);
    }
  }
};

struct CloudOffsets {
  std::vector<int64_t> on_host;  // (B + 1,)
  const int64_t* on_device;      // the same; null for one cloud, if no vector was given

  int64_t clouds() const { return on_host.size() - 1; }
  int64_t length(int64_t cloud) const { return on_host[cloud + 1] - on_host[cloud]; }

  Batch batch() const {
    int64_t longest = 0;
    for (int64_t cloud = 0; cloud < clouds(); ++cloud) longest = std::max(longest, length(cloud));
    return {clouds(), longest, on_host.back(), {on_device, true}};
  }
};

// Both results have as many clouds as either vector names, and at least one.
std::array<CloudOffsets, 2> find_offsets(const std::array<CloudNumbers, 2>& vectors,
                                         CpuRuntime& runtime);
std::array<CloudOffsets, 2> find_offsets(const std::array<CloudNumbers, 2>& vectors,
                                         CudaRuntime& runtime);

// A copy in scratch memory.
const int64_t* to_device(const std::vector<int64_t>& values, CpuRuntime& runtime);
const int64_t* to_device(const std::vector<int64_t>& values, CudaRuntime& runtime);

}  // namespace layerzoo
