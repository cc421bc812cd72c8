#include <algorithm>

#include "gather/gather.h"

namespace layerzoo {

void gather_neighbors(const Gather& gather, CpuRuntime& runtime) {
  const int64_t bytes = gather.row_bytes;
  const auto copy_rows = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t point = checked_index(gather.index[i], gather.points);
      char* row = static_cast<char*>(gather.gathered) + i * bytes;
      if (point < 0) {
        std::fill_n(row, bytes, 0);
      } else {
        const int64_t source = i / gather.slots * gather.points + point;
        std::copy_n(static_cast<const char*>(gather.features) + source * bytes, bytes, row);
      }
    }
  };
  runtime.parallel_for(gather.clouds * gather.slots, grain_for(8 + bytes / 8), copy_rows);
}

}  // namespace layerzoo
