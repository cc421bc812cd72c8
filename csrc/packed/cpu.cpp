#include "packed/offsets.h"

namespace layerzoo {

void check_offsets(const Batch& batch, CpuRuntime&) {
  using std::to_string;
  const auto refuse = [&](const std::string& rule) {
    throw std::invalid_argument(std::string(batch.name) + " must " + rule);
  };
  const Indices& offsets = batch.starts;
  if (offsets[0] != 0) {
    refuse("start at 0, got " + to_string(offsets[0]) + "; B clouds have B + 1 offsets");
  }
  for (int64_t cloud = 0; cloud < batch.clouds; ++cloud) {
    if (offsets[cloud + 1] >= offsets[cloud]) continue;
    refuse("not decrease, got " + to_string(offsets[cloud + 1]) + " after " +
           to_string(offsets[cloud]));
  }
  if (offsets[batch.clouds] != batch.rows) {
    refuse("end at the number of rows, " + to_string(batch.rows) + ", got " +
           to_string(offsets[batch.clouds]));
  }
}

}  // namespace layerzoo
