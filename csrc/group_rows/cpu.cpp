#include <algorithm>
#include <numeric>

#include "group_rows/group_rows.h"

namespace layerzoo {

void group_rows(const Grouping& grouping, CpuRuntime&) {
  int64_t* cursors = grouping.offsets;  // each starts where its bin does, and stops at its end
  std::fill_n(cursors, grouping.bins(), 0);
  for (int64_t row = 0; row < grouping.rows; ++row) ++cursors[grouping.bin(row)];
  std::exclusive_scan(cursors, cursors + grouping.bins(), cursors, int64_t{0});
  for (int64_t row = 0; row < grouping.rows; ++row) {
    grouping.order[cursors[grouping.bin(row)]++] = row;
  }
}

}  // namespace layerzoo
