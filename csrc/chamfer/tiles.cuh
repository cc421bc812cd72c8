// What the kernels that go through a batch tile by tile share.
#pragma once

#include "chamfer/chamfer.h"
#include "common/cuda.cuh"
#include "packed/pair_tiling.h"

namespace layerzoo {

// What each tile adds to its pair's loss.
struct Shares {
  PairTiling tiling;
  double* values;

  template <typename T>
  Shares(const Chamfer<T>& op, int rows, Allocator& memory)
      : tiling(op.batch, rows), values(memory.scratch<double>(tiling.total)) {}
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
