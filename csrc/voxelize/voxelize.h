// voxelize finds the cells of a grid that hold a point, at L levels. Level l has cells 2^l times
// as large, and its members are the voxels of level l - 1; those of level 0 are the P points.
//
// Points are sorted once, by cloud and along the Z-order curve. That keeps the members of every
// voxel together at every level, so all that follows is to number the runs.
#pragma once

#include <cmath>

#include "common/clouds.h"
#include "common/runtime.h"

namespace layerzoo {

constexpr int kCellBits = 21;
constexpr int kCellLimit = 1 << (kCellBits - 1);  // cells lie in [-kCellLimit, kCellLimit)
constexpr int kMostLevels = kCellBits;

struct Voxelization {
  DType dtype;   // float32 or float64
  int64_t rows;  // P
  int dimensions, levels;
  bool narrow;  // lets a GPU sort fewer bits, and report cells past 2^15 as out of range
  double size[3];
  Clouds clouds;
  const void* points;  // (P, D)

  // Each level has room for P voxels. What lies past its last one is left as it is.
  int* coords;       // (L, P, D)
  int64_t* index;    // (L, P): each member's voxel, or -1
  int64_t* starts;   // (L, P + 1): each voxel's first member, and the end of the last
  int64_t* order;    // (P,): the points as level 0's starts count them
  int64_t* summary;  // (L, B + 1) offsets, then 1 + the last point that is out of range, or 0
};

struct alignas(16) Cell {
  int at[3];
  int cloud;  // B for a point in no voxel, so that it sorts last
};

template <typename T>
LZ_INLINE Cell cell_of(const Voxelization& job, int64_t row, bool& is_out_of_range) {
  const T* point = static_cast<const T*>(job.points) + row * job.dimensions;
  Cell cell = {{0, 0, 0}, static_cast<int>(job.clouds.of(row))};
  bool is_finite = true, fits = true;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis >= job.dimensions) break;
    const T at = std::floor(point[axis] / static_cast<T>(job.size[axis]));
    is_finite &= point[axis] - point[axis] == 0;
    fits &= at >= -kCellLimit && at < kCellLimit;
    if (fits) cell.at[axis] = static_cast<int>(at);
  }
  is_out_of_range = is_finite && !fits;
  return fits ? cell : Cell{{0, 0, 0}, static_cast<int>(job.clouds.count)};
}

// x takes the highest of each three bits.
LZ_INLINE uint64_t z_order(const Cell& cell) {
  uint64_t code = 0;
  for (int axis = 0; axis < 3; ++axis) {
    uint64_t bits = cell.at[axis] + kCellLimit;
    bits = (bits | bits << 32) & 0x001f00000000ffff;
    bits = (bits | bits << 16) & 0x001f0000ff0000ff;
    bits = (bits | bits << 8) & 0x100f00f00f00f00f;
    bits = (bits | bits << 4) & 0x10c30c30c30c30c3;
    bits = (bits | bits << 2) & 0x1249249249249249;
    code = code << 1 | bits;
  }
  return code;
}

// One of the P + 1 places in the sorted order; the last stands for its end.
struct Place {
  int64_t position;
  int row;
  Cell cell;
  int cloud_before;
  uint32_t changes;  // the bits in which the cell differs from the one before

  LZ_INLINE Place(const Voxelization& job, const Cell* cells, const int* sorted, int64_t place)
      : position(place), row(-1), cell{{0, 0, 0}, static_cast<int>(job.clouds.count)} {
    Cell before = place > job.rows ? cell : Cell{{0, 0, 0}, -1};
    if (place < job.rows) cell = cells[row = sorted[place]];
    if (place > 0 && place <= job.rows) before = cells[sorted[place - 1]];
    cloud_before = before.cloud;
    changes = cell.cloud != before.cloud ? ~0u : 0;
    for (int axis = 0; axis < 3; ++axis) changes |= cell.at[axis] ^ before.at[axis];
  }

  // The end of the last voxel counts as the start of one more.
  LZ_INLINE bool starts_voxel(int level) const { return changes >> level != 0; }

  // `voxel` numbers this place's voxel at `level`, and `member` at the level below.
  LZ_INLINE void write(const Voxelization& job, int level, int64_t voxel, int64_t member) const {
    const bool is_point = cell.cloud < job.clouds.count;
    if (level == 0 && row >= 0) {
      job.order[position] = row;
      job.index[row] = is_point ? voxel : -1;
    }
    if (level > 0 && is_point && starts_voxel(level - 1)) {
      job.index[level * job.rows + member] = voxel;
    }
    if (!starts_voxel(level)) return;
    job.starts[level * (job.rows + 1) + voxel] = level == 0 ? position : member;
    for (int cloud = cloud_before + 1; cloud <= cell.cloud; ++cloud) {
      job.summary[level * (job.clouds.count + 1) + cloud] = voxel;
    }
    for (int axis = 0; axis < 3; ++axis) {
      if (!is_point || axis >= job.dimensions) break;
      job.coords[(level * job.rows + voxel) * job.dimensions + axis] = cell.at[axis] >> level;
    }
  }
};

void voxelize(const Voxelization& job, CpuRuntime& runtime);
void voxelize(const Voxelization& job, CudaRuntime& runtime);

}  // namespace layerzoo
