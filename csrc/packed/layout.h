// Where a cloud's rows and tiles lie in a padded or a packed batch.
//
// Only the device knows the lengths of a packed batch. So each cloud gets one spare tile, which
// makes room for its last, partly filled one: no prefix sum is needed, and the host knows the
// total.
#pragma once

#include "common/batch.h"

namespace layerzoo {

LZ_INLINE bool is_packed(const Batch& batch) { return batch.starts && !batch.lengths; }

// A cloud's rows, with its padding.
LZ_INLINE int64_t room_of(const Batch& batch, int64_t cloud) {
  return is_packed(batch) ? batch.length(cloud) : batch.capacity;
}

// What the host goes by when it picks a method: the longest cloud if it knows, or else the mean.
inline int64_t typical_length(const Batch& batch) {
  const bool is_unknown = is_packed(batch) && batch.capacity == batch.rows && batch.clouds > 0;
  return is_unknown ? ceil_div(batch.rows, batch.clouds) : batch.capacity;
}

// The last cloud for which first(cloud) <= position, or 0.
template <typename First>
LZ_INLINE int find_cloud(const Batch& batch, int64_t position, const First& first) {
  int low = 0;
  for (int high = batch.clouds; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (first(middle) <= position ? low : high) = middle;
  }
  return low;
}

// For tiles of `size` rows.
LZ_INLINE int64_t first_tile(const Batch& batch, int64_t cloud, int size) {
  if (!is_packed(batch)) return cloud * ceil_div(batch.capacity, size);
  return static_cast<uint64_t>(batch.starts[cloud]) / size + cloud;
}

LZ_INLINE int64_t tile_count(const Batch& batch, int size) {
  if (!is_packed(batch)) return batch.clouds * ceil_div(batch.capacity, size);
  return batch.clouds ? batch.rows / size + batch.clouds : 0;
}

// A cloud, and one of its rows or tiles. A spare tile lies past the cloud's end.
struct Located {
  int64_t cloud, index;
};

LZ_INLINE Located locate_tile(const Batch& batch, int64_t tile, int size) {
  const auto first = [&](int64_t cloud) { return first_tile(batch, cloud, size); };
  const int64_t cloud =
      is_packed(batch) ? find_cloud(batch, tile, first) : tile / ceil_div(batch.capacity, size);
  return {cloud, tile - first(cloud)};
}

LZ_INLINE Located locate_row(const Batch& batch, int64_t row) {
  const auto first = [&](int64_t cloud) { return batch.start(cloud); };
  const int64_t cloud = is_packed(batch) ? find_cloud(batch, row, first) : row / batch.capacity;
  return {cloud, row - first(cloud)};
}

}  // namespace layerzoo
