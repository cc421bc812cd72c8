// How kernels divide a batch of pairs: into tiles of one cloud's rows.
#pragma once

#include "chamfer/chamfer.h"
#include "common/cuda.cuh"

namespace layerzoo {

struct Tile {
  int64_t pair;
  int side;
  int64_t first_row;
};

// A pair's tiles are consecutive: those of x, then those of y.
struct Tiling {
  int rows;
  int64_t of_x, of_pair, total;

  template <typename T>
  Tiling(const Chamfer<T>& op, int rows)
      : rows(rows),
        of_x(ceil_div(op.batch[0].capacity, rows)),
        of_pair(of_x + ceil_div(op.batch[1].capacity, rows)),
        total(op.pairs() * of_pair) {}

  __device__ Tile operator[](unsigned tile) const {
    const unsigned per_pair = of_pair, place = tile % per_pair;
    const int side = place >= of_x;
    return {tile / per_pair, side, (place - side * of_x) * rows};
  }
};

// What each tile adds to its pair's loss.
struct Shares {
  Tiling tiling;
  double* values;

  template <typename T>
  Shares(const Chamfer<T>& op, int rows, Allocator& memory)
      : tiling(op, rows), values(memory.scratch<double>(tiling.total)) {}
};

// What the loss is divided by, in every thread of the block.
template <typename T>
__device__ int64_t block_divisor(const Chamfer<T>& op) {
  if (op.reduction != Reduction::kMean) return 1;
  int64_t pairs = 0;
  for (int64_t pair = threadIdx.x; pair < op.pairs(); pair += blockDim.x) {
    pairs += op.counted(0, pair) > 0;
  }
  return max(block_sum(pairs), int64_t{1});
}

}  // namespace layerzoo
