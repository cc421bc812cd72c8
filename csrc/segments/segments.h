// Folds runs of rows into one row each, and hands a row back to each row of its run:
//
//   folded[b, c] = sum, mean, max or min over offsets[b] <= i < offsets[b + 1] of values[order[i],
//   c]
//
// Values are (P, C) and offsets (B + 1,). `order` is a permutation of the rows, by default none.
// Rows outside all segments take no part and are handed 0. An empty segment gives 0, and NaN is
// passed on. No result depends on the threads.
#pragma once

#include "common/errors.h"
#include "common/runtime.h"

namespace layerzoo {

struct Segments {
  DType dtype;
  int64_t count;     // B
  int64_t rows;      // P
  int64_t channels;  // C
  Indices offsets;
  const int64_t* order;  // (P,) or null. Without it, offsets start at 0

  LZ_INLINE int64_t row(int64_t position) const {
    return order ? checked_row(order[position]) : position;
  }

 private:
  LZ_INLINE int64_t checked_row(int64_t row) const {
#ifdef __CUDA_ARCH__
    assert(row >= 0 && row < rows && "order is out of range");
#else
    if (row < 0 || row >= rows) throw_out_of_range("order", row, 0, rows - 1);
#endif
    return row;
  }
};

struct SegmentSum {
  const void* values;
  bool is_mean;
  void* folded;
};

struct SegmentExtreme {
  const void* values;
  bool is_min;
  void* folded;
  int32_t* winners;  // (B, C): the lowest row that holds the result, or -1
};

struct SegmentSoftmax {
  const void* values;
  void* shares;  // (P, C)
};

// The gradient of a sum or an extreme.
struct SegmentSpread {
  const void* folded;      // (B, C)
  const int32_t* winners;  // (B, C), or null: the one row that gets a channel
  bool is_mean;            // divides by the segment's length
  void* spread;            // (P, C)
};

void compute(const Segments& segments, const SegmentSum& sum, CpuRuntime& runtime);
void compute(const Segments& segments, const SegmentSum& sum, CudaRuntime& runtime);
void compute(const Segments& segments, const SegmentExtreme& extreme, CpuRuntime& runtime);
void compute(const Segments& segments, const SegmentExtreme& extreme, CudaRuntime& runtime);
void compute(const Segments& segments, const SegmentSoftmax& softmax, CpuRuntime& runtime);
void compute(const Segments& segments, const SegmentSoftmax& softmax, CudaRuntime& runtime);
void compute(const Segments& segments, const SegmentSpread& spread, CpuRuntime& runtime);
void compute(const Segments& segments, const SegmentSpread& spread, CudaRuntime& runtime);

}  // namespace layerzoo
