// The clouds of a packed batch, for kernels that give a thread to each row.
#pragma once

#include "common/errors.h"

namespace layerzoo {

struct Clouds {
  int64_t count;    // B
  int64_t rows;     // of the whole array
  Indices offsets;  // (B + 1,), or null for one cloud

  LZ_INLINE int64_t start(int64_t cloud) const { return offsets ? offsets[cloud] : cloud * rows; }

  // B for a row past the last cloud.
  LZ_INLINE int64_t of(int64_t row) const {
    int64_t low = 0, high = count;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (start(middle + 1) <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // Of one of the B + 1 offsets. With `spare_rows`, the last cloud may end before the array does.
  LZ_INLINE void check(int64_t entry, bool spare_rows) const {
    if (!offsets || entry > count) return;
    const int64_t offset = offsets[entry];
    const bool rises = entry == 0 ? offset == 0 : offset >= offsets[entry - 1];
    const bool fits = rises && (entry < count || spare_rows ? offset <= rows : offset == rows);
#ifdef __CUDA_ARCH__
    assert(fits && "offsets must rise from 0 to the number of rows");
#else
    if (!fits) {
      throw std::invalid_argument("expected offsets that rise from 0 to " + std::to_string(rows) +
                                  ", got " + std::to_string(offset) + " at position " +
                                  std::to_string(entry));
    }
#endif
  }
};

}  // namespace layerzoo
