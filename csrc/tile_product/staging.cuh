// How gathered rows reach shared memory, for both products.
//
// Everything moves in pieces of 16 bytes. A stage holds two operands, each a stack of lines of
// eight pieces, and piece j of line i lies at place j ^ i % 8. That is the layout that Hopper's
// tensor cores read, and it keeps the older ways of reading free of bank conflicts too.
#pragma once

#include "common/generation.cuh"

namespace layerzoo {

template <typename T>
bool has_tensor_cores(Generation generation, bool tf32) {
  return std::is_same_v<T, Half> || (generation != kTuring && (sizeof(T) == 2 || tf32));
}

using Piece = uint4;
constexpr int kLinePieces = 8, kLineBytes = kLinePieces * sizeof(Piece);

// How far a stage advances the sum: by channels in a convolution, by pairs in a weight's gradient.
template <typename T>
constexpr int kDepth = kLineBytes / sizeof(T);

__device__ __forceinline__ unsigned swizzled(unsigned line, unsigned piece) {
  return line * kLinePieces + (piece ^ line % kLinePieces);
}

// A line runs along the sum, or with kAcross over kDepth of the result's rows or columns; then
// kDepth lines make a panel, and the panels follow one another.
template <bool kAcross, typename T>
__device__ __forceinline__ const T* element(const Piece* operand, unsigned outer, unsigned depth) {
  const unsigned line = kAcross ? outer / kDepth<T> * kDepth<T> + depth : outer;
  const unsigned place = kAcross ? outer % kDepth<T> : depth;
  return reinterpret_cast<const T*>(operand + swizzled(line, place / kPackWidth<T>)) +
         place % kPackWidth<T>;
}

__device__ __forceinline__ Piece* aligned_shared() {
  extern __shared__ __align__(1024) Piece shared_pieces[];
  return shared_pieces;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy, or writes zeros and leaves `source` unread.
template <typename Unit>
__device__ __forceinline__ void copy_or_zero(Unit* shared, const Unit* source, bool exists) {
#if __CUDA_ARCH__ >= 800
  const int bytes = exists ? sizeof(Unit) : 0;
  if constexpr (sizeof(Unit) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(source), "r"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)),
                 "l"(source), "r"(bytes));
  }
#else
  *shared = exists ? __ldg(source) : Unit{};
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kStillPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
#endif
}

// The sizes of a block's tile of the result, and of its pipeline.
template <typename T_, int kRows_, int kColumns_, int kThreads_, int kStages_, int kPending_>
struct Tile {
  using T = T_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kThreads = kThreads_;
  static constexpr int kStages = kStages_;
  static constexpr int kPending = kPending_;  // products still running when the next step begins
  static constexpr int kAhead = kStages - 1 - kPending;
  static constexpr int kLeftPieces = kRows * kLinePieces;
  static constexpr int kStagePieces = (kRows + kColumns) * kLinePieces;
  static constexpr int kLinesAtOnce = kThreads / kLinePieces;
};

// Multiplies `steps` stages, which load(step, stage) fills in order, kAhead steps early.
template <typename Engine, typename Load>
__device__ __forceinline__ void run_pipeline(Engine& engine, Piece* stages, int steps,
                                             const Load& load) {
  if (steps == 0) return;
  int filled = 0, used = 0;
  const auto next = [&](int& stage) {
    Piece* pieces = stages + stage * Engine::kStagePieces;
    stage = stage + 1 == Engine::kStages ? 0 : stage + 1;
    return pieces;
  };
  const auto fill = [&](int step) {
    if (step < steps) load(step, next(filled));
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < Engine::kAhead; ++step) fill(step);
  int step = 0;
#pragma unroll 1
  do {
    await_copies<Engine::kAhead - 1>();
    engine.multiply(next(used), [&] { fill(step + Engine::kAhead); });
  } while (++step < steps);
  engine.finish();
}

// Stores the tile's sums where they lie inside a (height, width) matrix of even width.
template <typename Engine, typename W>
__device__ __forceinline__ void store_sums(const Engine& engine, W* matrix, int height, int width,
                                           int first_row, int first_column) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int r = 0; r < 2 * Engine::kStrips; ++r) {
    const int64_t row = first_row + Engine::first_row(r / 2) + r % 2 * 8 + lane / 4;
#pragma unroll
    for (int c = 0; c < Engine::kWarpColumns; c += 8) {
      const int column = first_column + Engine::first_column() + c + lane % 4 * 2;
      const W* sums = &engine.sums[r / 2][c / 2 + r % 2 * 2];
      if (row < height && column < width) {
        store_pack<2>(matrix + row * width + column, {sums[0], sums[1]});
      }
    }
  }
}

template <typename Bits>
__global__ void pad_rows(const Bits* rows, int64_t count, int channels, int pieces, Piece* padded) {
  const int64_t i = global_thread();
  if (i >= count * pieces) return;
  const int64_t row = i / pieces;
  const int first = (i - row * pieces) * kPackWidth<Bits>;
  Pack<Bits, kPackWidth<Bits>> piece;
#pragma unroll
  for (int j = 0; j < kPackWidth<Bits>; ++j) {
    piece[j] = first + j < channels ? rows[row * channels + first + j] : 0;
  }
  store_pack(reinterpret_cast<Bits*>(padded + i), piece);
}

// Rows of whole, aligned pieces: the array itself, or a copy that is padded with zeros.
struct PieceRows {
  const Piece* data;
  int pieces;

  static PieceRows of(const void* array, DType dtype, int64_t rows, int64_t channels,
                      CudaRuntime& runtime) {
    const int64_t bytes = channels * size_of(dtype);
    const int pieces = ceil_div(bytes, sizeof(Piece));
    if (bytes % sizeof(Piece) == 0 && is_aligned(array, sizeof(Piece))) {
      return {static_cast<const Piece*>(array), pieces};
    }
    Piece* padded = runtime.scratch<Piece>(rows * pieces);
    dispatch_bits(dtype, [&]<typename Bits>() {
      launch(pad_rows<Bits>, thread_per_item(rows * pieces), runtime,
             static_cast<const Bits*>(array), rows, static_cast<int>(channels), pieces, padded);
    });
    return {padded, pieces};
  }
};

}  // namespace layerzoo
