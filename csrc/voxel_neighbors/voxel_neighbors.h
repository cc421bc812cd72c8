// voxel_neighbors finds, for each of Q query cells and each of the K taps of a window, the lowest
// of V rows of the same cloud whose coordinates are, on every axis,
//
//   query * stride - padding + tap * dilation      or, for the inverse,
//   (query + padding - tap * dilation) / stride    where that is a whole number.
//
// Slots count the taps with the first axis slowest. Rows are filed by blocks of 2x2x2 cells in a
// hash set, so a window of 27 cells takes 8 searches, and one of 125 takes 27.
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

// Blocks are two cells long on every axis but the first.
LZ_INLINE constexpr int block_bits(int axis) { return axis > 0; }
constexpr int kBlockCells = 1 << (kAxes - 1);

// A cell of one cloud or, as a key of the set, a block.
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

  // A CPU gives groups of 2x2x2 blocks adjacent buckets, so that most searches hit its cache.
  LZ_INLINE uint32_t hash() const {
#ifdef __CUDA_ARCH__
    constexpr int kBit = 0;
#else
    constexpr int kBit = 1;
#endif
    const uint32_t group =
        mix_bits((cloud + at[0] * 0x632be5abu) * 0x27d4eb2fu + (at[1] >> kBit) * 0x9e3779b1u +
                 (at[2] >> kBit) * 0x165667b1u + (at[3] >> kBit) * 0x7feb352du);
    return group ^ ((at[1] & kBit) << 2 | (at[2] & kBit) << 1 | (at[3] & kBit));
  }

  LZ_INLINE bool holds(const VoxelSearch& search, int row) const {
    if (row < begin || row >= end) return false;
    const int* past = search.coords + (int64_t{row} + 1) * search.dimensions;
    bool same = true;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (kAxes - axis > search.dimensions) continue;
      same &= past[axis - kAxes] >> block_bits(axis) == at[axis];
    }
    return same;
  }
};

struct alignas(16) Block {
  int rows[kBlockCells];  // the lowest in each cell, or -1
};

struct Blocks {
  RowSet set;     // has one row of each block,
  Block* blocks;  // and that row's place here holds it

  // Both lie in one array of this many ints, which start as -1.
  static int64_t size_for(int64_t rows) { return RowSet::buckets_for(rows) + rows * kBlockCells; }

  Blocks(int* memory, int64_t rows)
      : set{memory, static_cast<uint32_t>(RowSet::buckets_for(rows) - 1)},
        blocks(reinterpret_cast<Block*>(memory + RowSet::buckets_for(rows))) {}

  LZ_INLINE void insert(const VoxelSearch& search, int64_t row) const {
    Site site = Site::of(search, search.coords, search.clouds, row);
    if (site.begin == site.end) return;
    int cell = 0;
    for (int axis = 1; axis < kAxes; ++axis) {
      cell = 2 * cell + (site.at[axis] & 1);
      site.at[axis] >>= 1;
    }
    const int owner =
        set.insert(site.hash(), row, [&](int held) { return site.holds(search, held); });
    unsigned* lowest = reinterpret_cast<unsigned*>(blocks[owner].rows + cell);  // -1 is the highest
#ifdef __CUDA_ARCH__
    atomicMin(lowest, static_cast<unsigned>(row));
#else
    *lowest = std::min<unsigned>(*lowest, row);
#endif
  }
};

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

// The slot of each cell of a block, as far as the axes walked so far tell; -1 if no tap meets it.
template <int kCells>
struct Slots {
  int of[kCells];
};

// Writes the rows that one query finds into its `entries`, and leaves the empty slots alone.
template <int kAxis = 0, int kCells = 1>
LZ_INLINE void walk_window(const VoxelSearch& search, const Blocks& filed, Site site, int* entries,
                           const Slots<kCells>& slots = {}) {
  if constexpr (kAxis == kAxes) {
    const int owner = filed.set.find(site.hash(), [&](int row) { return site.holds(search, row); });
    if (owner < 0) return;
    const Block block = filed.blocks[owner];
    for (int cell = 0; cell < kBlockCells; ++cell) {
      if ((slots.of[cell] | block.rows[cell]) >= 0) entries[slots.of[cell]] = block.rows[cell];
    }
  } else {
    constexpr int kBits = block_bits(kAxis);
    const Axis axis = search.window[kAxis];
    const int query = site.at[kAxis];
    for (int tap = 0;;) {
      int at = 0, next;
      while (tap < axis.taps && !reach(axis, search.inverse, query, tap, at)) ++tap;
      if (tap == axis.taps) return;
      const int first = tap++;
      const bool has_next = kBits && tap < axis.taps &&
                            reach(axis, search.inverse, query, tap, next) && next == (at ^ 1);
      const int second = has_next ? tap++ : -1;
      Slots<kCells << kBits> inner;
      for (int cell = 0; cell < kCells << kBits; ++cell) {
        const int outer = slots.of[cell >> kBits], own = (cell ^ at) & kBits ? second : first;
        inner.of[cell] = (outer | own) < 0 ? -1 : outer * axis.taps + own;
      }
      site.at[kAxis] = at >> kBits;
      walk_window<kAxis + 1>(search, filed, site, entries, inner);
    }
  }
}

LZ_INLINE void find_neighbors(const VoxelSearch& search, const Blocks& filed, int64_t row) {
  const Site site = Site::of(search, search.query, search.query_clouds, row);
  if (site.begin < site.end) walk_window(search, filed, site, search.index + row * search.slots);
}

void voxel_neighbors(const VoxelSearch& search, CpuRuntime& runtime);
void voxel_neighbors(const VoxelSearch& search, CudaRuntime& runtime);

}  // namespace layerzoo
