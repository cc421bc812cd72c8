// Runs a step on the CPU. Items are cut into chunks of a fixed size, whose sums are added in order,
// so the result doesn't depend on the number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "norm_steps/step.h"

namespace layerzoo::batch_norm {

template <typename Step, typename Total = NoTotal>
void sweep(const Step& step, Extent extent, CpuRuntime& runtime, const Total& total = {}) {
  constexpr int V = Step::kWidth;
  constexpr int64_t kRowsPerChunk = 256;
  const int64_t chunk_items = ceil_div(kRowsPerChunk, extent.depth);
  const int64_t chunks = ceil_div(extent.items, chunk_items), lanes = extent.channels / V;

  std::vector<decltype(step.prepare(0))> constants;
  for (int64_t lane = 0; lane < lanes && chunks > 0; ++lane) {
    constants.push_back(step.prepare(lane * V));
  }
  std::vector<typename Step::Totals> partial(Step::kSums > 0 ? chunks * lanes : 1);

  const int64_t grain = grain_for(kRowsPerChunk * extent.channels / 2);
  runtime.parallel_for(chunks, grain, [&](int64_t first_chunk, int64_t last_chunk) {
    const Step own = step;  // a copy that the step's stores can't alias
    const int64_t end = std::min(last_chunk * chunk_items, extent.items);
    for (int64_t item = first_chunk * chunk_items; item < end; ++item) {
      auto* sums = partial.data() + (Step::kSums > 0 ? item / chunk_items * lanes : 0);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        own.finish(constants[lane], own.fetch(item, lane * V), item, lane * V,
                   sums[Step::kSums > 0 ? lane : 0]);
      }
    }
  });

  if constexpr (Step::kSums > 0) {
    for (int64_t lane = 0; lane < lanes && is_needed(total); ++lane) {
      double sums[V][Step::kSums] = {};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        for (int row = 0; row < Step::kSums; ++row) {
          for (int i = 0; i < V; ++i) sums[i][row] += partial[chunk * lanes + lane][row][i];
        }
      }
      for (int i = 0; i < V; ++i) total(lane * V + i, sums[i]);
    }
  }
}

}  // namespace layerzoo::batch_norm
