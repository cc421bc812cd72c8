#include <algorithm>

#include "ratio_sample/ratio_sample.h"

namespace layerzoo {

void fill_empty_slots(const Sampling& sampling, CpuRuntime&) {
  for (int64_t cloud = 0; cloud < sampling.batch.clouds; ++cloud) {
    int64_t* slots = sampling.index + sampling.samples.start(cloud);
    std::replace(slots, slots + sampling.samples.length(cloud), int64_t{-1},
                 sampling.batch.start(cloud));
  }
}

}  // namespace layerzoo
