// voxel_neighbors finds, for each of Q query cells and each of the K taps of a window, the lowest
// of V rows of the same cloud whose coordinates are, on every axis,
//
//   query * stride - padding + tap * dilation      or, for the inverse,
//   (query + padding - tap * dilation) / stride    where that is a whole number.
//
// Slots count the taps with the first axis slowest. Rows go into a hash set, and each query then
// walks its window.
#pragma once

#include "common/clouds.h"
#include "common/runtime.h"
#include "primitives/hash.h"

namespace layerzoo {

// Coordinates of fewer axes are the last ones; the others have one tap.
constexpr int kAxes = 4;

struct Axis {
  int taps = 1, stride = 1, padding = 0, dilation = 1;
};

struct VoxelSearch {
  int dimensions;  // D
  int64_t slots;   // K
  Axis window[kAxes];
  bool inverse;
  Clouds query_clouds, clouds;
  const int* query;   // (Q, D)
  const int* coords;  // (V, D)
  int* index;         // (Q, K)
};

// A cell of one cloud, as the key of a row.
struct Site {
  int at[kAxes];
  int cloud, begin, end;  // the cloud, and its rows

  static LZ_INLINE Site of(const VoxelSearch& search, const int* coords, const Clouds& clouds,
                           int64_t row) {
    Site site = {{}, 0, 0, 0};
    if (row >= clouds.rows) return site;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int column = axis - (kAxes - search.dimensions);
      site.at[axis] = column < 0 ? 0 : coords[row * search.dimensions + column];
    }
    site.cloud = clouds.of(row);
    if (site.cloud < clouds.count) {
      site.begin = search.clouds.start(site.cloud);
      site.end = search.clouds.start(site.cloud + 1);
    }
    return site;
  }

  // The eight cells of a 2x2x2 block get adjacent buckets, so a window reads few cache lines.
  LZ_INLINE uint32_t hash() const {
    const uint32_t block = (cloud + at[0] * 0x632be5abu) * 0x27d4eb2fu +
                           (at[1] >> 1) * 0x9e3779b1u + (at[2] >> 1) * 0x165667b1u +
                           (at[3] >> 1) * 0x7feb352du;
    return mix_bits(block) ^ ((at[1] & 1) << 2 | (at[2] & 1) << 1 | (at[3] & 1));
  }

  LZ_INLINE bool is_at(const VoxelSearch& search, int row) const {
    if (row < begin || row >= end) return false;
    const int* last = search.coords + (int64_t{row} + 1) * search.dimensions - 1;
    bool same = true;
    for (int back = 0; back < kAxes; ++back) {
      if (back < search.dimensions) same &= last[-back] == at[kAxes - 1 - back];
    }
    return same;
  }
};

LZ_INLINE void insert_row(const VoxelSearch& search, const RowSet& set, int64_t row) {
  const Site site = Site::of(search, search.coords, search.clouds, row);
  if (site.begin == site.end) return;
  set.insert(site.hash(), row, [&](int other) { return site.is_at(search, other); });
}

// Whether a cell lies under this tap; if so, `at` is its coordinate.
LZ_INLINE bool reach(const Axis& axis, bool inverse, int query, int tap, int& at) {
  const int64_t shift = int64_t{tap} * axis.dilation - axis.padding;
  const int64_t wide = inverse ? query - shift : int64_t{query} * axis.stride + shift;
  at = static_cast<int>(wide);
  if (at != wide) return false;
  if (!inverse || axis.stride == 1) return true;
  const int multiple = at;
  at /= axis.stride;
  return at * axis.stride == multiple;
}

// Calls found(row) for each slot in turn, with -1 for an empty one.
template <int kAxis = 0, typename Found>
LZ_INLINE void walk_window(const VoxelSearch& search, const RowSet& set, Site site, bool exists,
                           const Found& found) {
  if constexpr (kAxis == kAxes) {
    found(exists ? set.find(site.hash(), [&](int row) { return site.is_at(search, row); }) : -1);
  } else {
    const int query = site.at[kAxis];
    for (int tap = 0; tap < search.window[kAxis].taps; ++tap) {
      const bool reaches = reach(search.window[kAxis], search.inverse, query, tap, site.at[kAxis]);
      walk_window<kAxis + 1>(search, set, site, exists && reaches, found);
    }
  }
}

void voxel_neighbors(const VoxelSearch& search, CpuRuntime& runtime);
void voxel_neighbors(const VoxelSearch& search, CudaRuntime& runtime);

}  // namespace layerzoo
