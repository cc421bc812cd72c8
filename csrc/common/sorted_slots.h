// A neighbour table turned around, so that each point can sum what it is owed in a fixed order.
#pragma once

#include "common/dtype.h"

namespace layerzoo {

// A stable sort of each cloud's S slots by the point that they name.
struct SortedSlots {
  Indices keys;                    // (B, S) the table's entries, ascending
  const int64_t* slots = nullptr;  // (B, S) where in its cloud's table each entry stood

  explicit operator bool() const { return slots != nullptr; }
};

}  // namespace layerzoo
