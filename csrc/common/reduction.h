// How a loss's items are combined.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/runtime.h"

namespace layerzoo {

enum class Reduction { kNone, kMean, kSum };

inline Reduction parse_reduction(const std::string& name) {
  if (name == "none") return Reduction::kNone;
  if (name == "mean") return Reduction::kMean;
  if (name == "sum") return Reduction::kSum;
  throw std::invalid_argument("reduction must be mean, sum or none, got " + name);
}

// Adds up body(begin, end) over fixed blocks of items, so that the threads don't affect the sum.
template <typename Total, typename Body>
Total sum_in_blocks(int64_t count, int64_t block, CpuRuntime& runtime, const Body& body) {
  std::vector<Total> partial(ceil_div(count, block));
  runtime.parallel_for(partial.size(), 4, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      partial[i] = body(i * block, std::min(count, (i + 1) * block));
    }
  });
  Total total{};
  for (const Total& term : partial) total += term;
  return total;
}

}  // namespace layerzoo
