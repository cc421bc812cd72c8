// A batch of clouds as a (start, length) per cloud, so that padded and packed batches share
// kernels.
#pragma once

#include "common/errors.h"

namespace layerzoo {

struct Batch {
  int64_t clouds = 0;    // B
  int64_t capacity = 0;  // no cloud is longer: N of a padded batch
  int64_t rows = 0;      // of the whole array: B * N of a padded batch
  Indices starts;        // (B,), and one more without lengths; null: cloud b starts at b * capacity
  Indices lengths;       // (B,), or null: every cloud ends where the next one starts
  const char* name = "lengths";  // in messages, which only the host writes

  LZ_INLINE int64_t start(int64_t cloud) const { return starts ? starts[cloud] : cloud * capacity; }

  // Checked, so that rows [start, start + length) lie inside the array.
  LZ_INLINE int64_t length(int64_t cloud) const {
    const int64_t first = start(cloud);
    const int64_t count = lengths ? lengths[cloud] : starts ? starts[cloud + 1] - first : capacity;
    const bool fits = count >= 0 && count <= capacity && first >= 0 && first <= rows - count;
#ifdef __CUDA_ARCH__
    assert(fits && "lengths must be between 0 and the number of points");
#else
    if (!fits) {
      throw std::invalid_argument(std::string(name) + " must be between 0 and " +
                                  std::to_string(capacity) + ", got " + std::to_string(count) +
                                  " for cloud " + std::to_string(cloud));
    }
#endif
    return count;
  }
};

}  // namespace layerzoo
