// Threads copy the widest words that the rows' size and alignment allow, a few each.
#include "common/rows.cuh"
#include "gather/gather.h"

namespace layerzoo {
namespace {

constexpr int kThreads = 256;
constexpr int kWordsPerThread = 4;

template <typename Word>
__global__ void __launch_bounds__(kThreads) copy_rows(const Gather gather, int64_t words) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kWordsPerThread + threadIdx.x;
  const int64_t total = gather.clouds * gather.slots * words;
  int64_t sources[kWordsPerThread], points[kWordsPerThread];
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) {
    const RowPack at = row_pack(min(first + j * kThreads, total - 1), gather.slots, words);
    points[j] = gather.index[at.row];
    sources[j] = (at.cloud * gather.points + points[j]) * words + at.pack;
  }
  Word values[kWordsPerThread] = {};
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) checked_index(points[j], gather.points);
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) {
    if (points[j] >= 0) values[j] = static_cast<const Word*>(gather.features)[sources[j]];
  }
#pragma unroll
  for (int j = 0; j < kWordsPerThread; ++j) {
    const int64_t i = first + j * kThreads;
    if (i < total) static_cast<Word*>(gather.gathered)[i] = values[j];
  }
}

template <typename Word>
bool try_copy(const Gather& gather, CudaRuntime& runtime) {
  if (gather.row_bytes % sizeof(Word) || !is_aligned(gather.features, sizeof(Word))) return false;
  const int64_t words = gather.row_bytes / sizeof(Word);
  const int64_t blocks = ceil_div(gather.clouds * gather.slots * words, kThreads * kWordsPerThread);
  launch(copy_rows<Word>, {blocks, kThreads}, runtime, gather, words);
  return true;
}

}  // namespace

void gather_neighbors(const Gather& gather, CudaRuntime& runtime) {
  try_copy<uint4>(gather, runtime) || try_copy<uint32_t>(gather, runtime) ||
      try_copy<uint16_t>(gather, runtime);
}

}  // namespace layerzoo
