#include "eager_layers/filter.h"
#include "eager_layers/moves.h"
#include "norm_steps/sweep.cuh"

namespace layerzoo::eager_layers {

template <typename Body>
__global__ void each_element(int64_t count, const __grid_constant__ Body body) {
  if (global_thread() < count) body(global_thread());
}

template <typename Body>
void for_each(int64_t count, CudaRuntime& runtime, const Body& body) {
  launch(each_element<Body>, thread_per_item(count, 128), runtime, count, body);
}

constexpr int kCopyThreads = 256, kCopiesPerThread = 4;

// The blocks before ends[0] make the first copy, and so on.
struct Copies {
  Copy copies[kCopiesAtOnce];
  int ends[kCopiesAtOnce];
};

template <typename W>
__global__ void __launch_bounds__(kCopyThreads) make_copies(const __grid_constant__ Copies all) {
  int number = 0;
  while (blockIdx.x >= all.ends[number]) ++number;
  const Copy copy = all.copies[number];
  const int64_t block = blockIdx.x - (number > 0 ? all.ends[number - 1] : 0);
  const int64_t first = block * kCopyThreads * kCopiesPerThread + threadIdx.x;
  const bool is_small = copy.rows * copy.columns < INT32_MAX;  // which divides much faster
  W values[kCopiesPerThread];
  int64_t places[kCopiesPerThread];
  LZ_EACH(i, kCopiesPerThread) {
    const int64_t at = first + i * kCopyThreads;
    const int64_t row = is_small ? uint32_t(at) / uint32_t(copy.columns) : at / copy.columns;
    const int64_t column = at - row * copy.columns;
    places[i] = row < copy.rows ? row * copy.to_stride + column : -1;
    values[i] = copied_value<W>(copy, row < copy.rows ? row : 0, column);
  }
  LZ_EACH(i, kCopiesPerThread) {
    if (places[i] >= 0) write_as(copy.to, copy.to_type, places[i], values[i]);
  }
}

template <typename Runtime>
void Kernels<Runtime>::copy(const Copy* copies, int count, Runtime& runtime) {
  Copies all = {};
  int64_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    blocks += ceil_div(copies[i].rows * copies[i].columns, kCopyThreads * kCopiesPerThread);
    all.copies[i] = copies[i], all.ends[i] = blocks;
  }
  launch(
      std::any_of(copies, copies + count, needs_double) ? make_copies<double> : make_copies<float>,
      {blocks, kCopyThreads}, runtime, all);
}

template struct Kernels<CudaRuntime>;

}  // namespace layerzoo::eager_layers
