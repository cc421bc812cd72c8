// Rows on their way into the stages of the convolution's engines.
#pragma once

#include "linear/linear.h"
#include "tile_product/hopper_engine.cuh"
#include "tile_product/warp_engine.cuh"

namespace layerzoo {

// Rows of whole half pieces, so that widths such as 36 and 252 need no padded copy.
struct Operand {
  const uint2* data;
  int halves;

  static Operand of(const void* array, const Sizing& sizing, int channels, CudaRuntime& runtime) {
    if (channels % 4 == 0) return {static_cast<const uint2*>(array), channels / 4};
    const PieceRows padded = PieceRows::of(array, sizing.dtype, sizing.rows, channels, runtime);
    return {reinterpret_cast<const uint2*>(padded.data), 2 * padded.pieces};
  }

  // One piece of kCount rows that lie kApart lines apart, or zeros where there is none.
  template <int kCount, int kApart>
  __device__ __forceinline__ void stage(Piece* place, int row, int rows, int piece) const {
    const uint2* source = data + int64_t{row} * halves + 2 * piece;
    if (halves % 2 == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        copy_or_zero(place + i * kApart * kLinePieces,
                     reinterpret_cast<const Piece*>(source + i * kApart * halves),
                     row + i * kApart < rows && 2 * piece < halves);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      copy_or_zero(reinterpret_cast<uint2*>(place + i / 2 * kApart * kLinePieces) + i % 2,
                   source + i / 2 * kApart * halves + i % 2,
                   row + i / 2 * kApart < rows && 2 * piece + i % 2 < halves);
    }
  }
};

// Calls body<T>(whether the code that runs is Hopper's).
template <typename Body>
void dispatch_halves(DType dtype, const Body& body) {
  const Generation generation = running_generation();
  if (generation == kTuring) throw std::runtime_error("linear needs code for sm_80 or later");
  if (dtype == DType::kFloat16) return body.template operator()<Half>(generation == kHopper);
  body.template operator()<BFloat16>(generation == kHopper);
}

}  // namespace layerzoo
